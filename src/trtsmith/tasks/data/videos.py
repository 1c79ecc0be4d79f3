"""Local video files as frames, through PyAV."""

import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trtsmith.core import threads
from trtsmith.errors import InputError
from trtsmith.runtime.deferred import Card
from trtsmith.tasks.data.limits import MAX_PIXELS
from trtsmith.tasks.data.media import opened, pyav
from trtsmith.tasks.data.video_damage import frames_until_damage
from trtsmith.tasks.gpu.nvcuvid import Refused
from trtsmith.tasks.gpu.nvdec import Nvdec
from trtsmith.tasks.gpu.planes import Turn

_FORMATS = "asf,avi,flv,h264,hevc,m4v,matroska,mov,mpeg,mpegts,mpegvideo,mxf,ogg"
_MOST_DECODED = 2000  # To draw samples from a longer video, only its key frames are decoded.
_LEAST_KEY_FRAMES = 16
_TS_PACKETS = 188, 192, 204  # Bytes.


class Frame(NamedTuple):
    number: int
    seconds: float | None  # Since the first frame. A bare stream has no clock.
    stored: Any  # As its decoder gave it.
    turn: Turn


def read_frames(file: Path, most: int | None = None) -> Generator[Frame, None, None]:
    """Yield every frame, or at most so many from all over the video. Damage raises in its place."""
    step, keys = _sampling(file, most) if most else (1, None)
    with _opened(file) as stream:
        turn, start = None, None
        found = _key_frames(stream, keys) if keys else enumerate(_decoded(file, stream))
        for number, frame in itertools.islice(found, 0, None, step):
            if turn is None:
                turn, start = _turn(frame), frame.pts
            yield Frame(number, _seconds(stream, number, frame.pts, start), frame, turn)


def read_on_the_gpu(
    file: Path, card: Card, videos: int, refused: Callable[[str, int], None]
) -> Generator[Frame, None, None]:
    """Do as `read_frames`, which takes over where the GPU's decoder stops.

    `refused` then hears why, and after how many frames. So many `videos` are read at once.
    """
    done = 0
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(1) as thread:  # Opening a file decodes several of its frames.
            reading = threads.start(thread, lambda: _first_frame(file))
            stream, first = stack.enter_context(_opened(file)), reading.result()
        try:
            with contextlib.closing(Nvdec(stream, first, card, videos)) as decoder:
                turn, packets = _turn(first), decoder.packets(stream.container.demux())
                for frame in frames_until_damage(stream, packets, decoder.decode):
                    yield Frame(done, _seconds(stream, done, frame.pts, first.pts), frame, turn)
                    done += 1
            return
        except Refused as error:
            refused(str(error), done)
        except (pyav().FFmpegError, EOFError):
            refused("it is damaged", done)
    with contextlib.closing(read_frames(file)) as frames:
        yield from itertools.islice(frames, done, None)


def _first_frame(file: Path) -> Any:
    with _opened(file) as stream:
        stream.codec_context.thread_type = "NONE"  # It then reads no further than it must.
        return next(_decoded(file, stream))


def converter() -> Callable[[Frame], np.ndarray]:
    """Return what makes upright RGB pixels of the CPU's frames, for one thread."""
    convert = pyav().video.reformatter.VideoReformatter().reformat
    return lambda frame: frame.turn.applied(convert(frame.stored, format="rgb24").to_ndarray())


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
        # On threads, FFmpeg may give out the last frame before it has marked it as damaged.
        is_cut = container.format.name == "mpegts" and all(container.size % n for n in _TS_PACKETS)
        stream.codec_context.thread_type = "NONE" if is_cut else "AUTO"
        stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        yield stream


def _decoded(file: Path, stream: Any) -> Iterator[Any]:
    """Yield the frames up to the first damage. A decoder would paint over it without a word."""
    count = 0
    try:
        for frame in frames_until_damage(stream, stream.container.demux(), stream.decode):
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


def _turn(frame: Any) -> Turn:
    """Return how a player turns or mirrors the frames: `(x, y) @ matrix` is a pixel's place."""
    if (stored := frame.side_data.get("DISPLAYMATRIX")) is None:
        return Turn()
    matrix = np.frombuffer(bytes(stored), np.int32).reshape(3, 3)
    (across, x_down), (y_across, down) = matrix[:2, :2].tolist()
    if abs(x_down) > abs(across):
        return Turn(True, x_down < 0, y_across < 0)
    return Turn(False, down < 0, across < 0)
