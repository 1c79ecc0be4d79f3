"""Local video files as upright RGB frames, through PyAV."""

import contextlib
import itertools
import math
from collections.abc import Generator, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trtsmith.errors import InputError
from trtsmith.tasks.data.limits import MAX_PIXELS
from trtsmith.tasks.data.media import opened, pyav
from trtsmith.tasks.data.video_damage import frames_until_damage

_FORMATS = "asf,avi,flv,h264,hevc,m4v,matroska,mov,mpeg,mpegts,mpegvideo,mxf,ogg"
_MOST_DECODED = 2000  # To draw samples from a longer video, only its key frames are decoded.
_LEAST_KEY_FRAMES = 16


class Frame(NamedTuple):
    number: int
    seconds: float | None  # Since the first frame. A bare stream has no clock.
    pixels: np.ndarray


def read_frames(file: Path, most: int | None = None) -> Generator[Frame, None, None]:
    """Yield every frame, or at most so many from all over the video. Damage raises in its place."""
    step, keys = _sampling(file, most) if most else (1, None)
    with _opened(file) as stream:
        converter, matrix, start = pyav().video.reformatter.VideoReformatter(), None, None
        found = _key_frames(stream, keys) if keys else enumerate(_decoded(file, stream))
        for number, frame in itertools.islice(found, 0, None, step):
            if matrix is None:
                matrix, start = _display_matrix(frame), frame.pts
            pixels = converter.reformat(frame, format="rgb24").to_ndarray()
            yield Frame(
                number, _seconds(stream, number, frame.pts, start), _upright(pixels, matrix)
            )


def _seconds(stream: Any, number: int, ticks: int | None, start: int | None) -> float | None:
    if stream.container.format.name == "avi" and stream.codec_context.has_b_frames:
        return round(float(number / stream.guessed_rate), 6)  # Its stamps are in decoding order.
    if ticks is None or start is None:
        return None
    return round(float((ticks - start) * stream.time_base), 6)


def stated_frames(file: Path) -> int:
    """Estimate the number of frames from the header, or return 0."""
    with contextlib.suppress(InputError), _opened(file) as stream:
        seconds = (stream.container.duration or 0) / pyav().time_base
        return stream.frames or round(seconds * (stream.guessed_rate or 0))
    return 0


def frame_rate(file: Path) -> Fraction:
    with _opened(file) as stream:
        return stream.guessed_rate or Fraction(25)


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    """Open a file's main video stream."""
    with opened(file, _FORMATS, "a video that can be read") as container:
        if (stream := container.streams.best("video")) is None:
            raise InputError(f"'{file}' holds no video stream. Give a file with pictures.")
        if stream.codec_context is None:
            raise InputError(f"PyAV has no decoder for '{file}'. Convert it to H.264.")
        stream.codec_context.thread_type = "AUTO"
        stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        yield stream


def _decoded(file: Path, stream: Any) -> Iterator[Any]:
    """Yield the frames up to the first damage. A decoder would paint over it without a word."""
    count = 0
    try:
        for frame in frames_until_damage(stream):
            yield frame
            count += 1
    except (pyav().FFmpegError, EOFError) as error:
        why = f" {error}" if type(error) is EOFError and error.args else ""
        raise InputError(
            f"'{file}' is cut off or damaged after {count} frames. Copy or export it again.{why}"
        ) from error
    if not count:
        raise InputError(f"'{file}' holds no frames. Copy or export it again.")


def _sampling(file: Path, most: int) -> tuple[int, set[int] | None]:
    """Choose a step between frames, or for a long video the numbers of some key frames."""
    with _opened(file) as stream:
        is_key = [packet.is_keyframe for packet in stream.container.demux(stream) if packet.size]
    keys = [number for number, key in enumerate(is_key) if key]
    if len(is_key) > _MOST_DECODED and len(keys) >= min(most, _LEAST_KEY_FRAMES):
        return 1, set(keys[:: math.ceil(len(keys) / most)])
    return max(math.ceil(len(is_key) / most), 1), None


def _key_frames(stream: Any, numbers: set[int]) -> Iterator[tuple[int, Any]]:
    packets = (packet for packet in stream.container.demux(stream) if packet.size)
    for number, packet in enumerate(packets):
        if number in numbers:
            frames = [*stream.decode(packet), *stream.decode(None)]
            stream.codec_context.flush_buffers()
            yield from ((number, frame) for frame in frames if not frame.is_corrupt)


def _display_matrix(frame: Any) -> np.ndarray:
    """Return how a player turns or mirrors the frames: `(x, y) @ matrix` is a pixel's place."""
    stored = frame.side_data.get("DISPLAYMATRIX")
    if stored is None:
        return np.eye(2)
    return np.frombuffer(bytes(stored), np.int32).reshape(3, 3)[:2, :2]


def _upright(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    (across, x_down), (y_across, down) = matrix
    if abs(x_down) > abs(across):
        pixels, across, down = pixels.swapaxes(0, 1), y_across, x_down
    return pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
