"""`--draw`: copies of the pictures and videos, with the answers drawn on them."""

import collections
import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from trtsmith.core import threads
from trtsmith.core.files import names_another_format, writing
from trtsmith.core.staging import Staging
from trtsmith.errors import InputError, UnavailableError
from trtsmith.tasks.contract import Answer, DecodedTask
from trtsmith.tasks.data import media, videos
from trtsmith.tasks.data.ahead import WORKERS
from trtsmith.tasks.data.dataset import Dataset
from trtsmith.tasks.data.files import PICTURES
from trtsmith.tasks.data.images import decode, for_viewing
from trtsmith.tasks.results.drawing import drawn

_STILLS, _VIDEO = (".png", ".jpg", ".jpeg"), ".mp4"
_TICK = Fraction(1, 90000)
_BT601, _LIMITED_RANGE = 6, 1  # FFmpeg's numbers for how PyAV converts from RGB.


class Drawings:
    """Draws on threads. Each file is decoded again, so that no picture waits for its answer."""

    def __init__(self, target: Path, data: Dataset, staging: Staging, task: DecodedTask) -> None:
        """`target` is a folder, or for a single file it may be a file's name."""
        if not data.kinds or not data.kinds <= set(PICTURES):
            raise InputError("--draw needs images or videos in --data. Leave it out.")
        self._target, self._staging, self._task = target, staging, task
        self._only: Path | None = None
        if names_another_format(target):
            if len(data.files) > 1:
                raise InputError(
                    f"The data has {len(data.files)} files, and --draw '{target}' names one. "
                    "Name a folder."
                )
            self._only = staging.path(target, *((_VIDEO,) if "videos" in data.kinds else _STILLS))
        self._pool = ThreadPoolExecutor(1 if "videos" in data.kinds else WORKERS, "trtsmith-draw")
        self._started: collections.deque[Future[None]] = collections.deque()
        self._video: _DrawnVideo | None = None

    def add(self, files: Sequence[Any], answers: Sequence[Answer]) -> None:
        for file, answer in zip(files, answers, strict=True):
            if "frame" not in answer:
                self._start(
                    partial(_draw_picture, self._task, file, self._path(answer, _STILLS), answer)
                )
                continue
            if self._video is None or not answer["frame"]:
                self.finish()
                self._video = _DrawnVideo(file, self._path(answer, (_VIDEO,)))
            self._start(partial(self._video.add, self._task, answer))

    def _path(self, answer: Answer, suffixes: Sequence[str]) -> Path:
        name = answer["file"]
        name += "" if name.lower().endswith(tuple(suffixes)) else suffixes[0]
        return self._only or self._staging.path(self._target / name)

    def _start(self, job: Callable[[], None]) -> None:
        self._started.append(threads.start(self._pool, job))
        if len(self._started) > 2 * WORKERS:
            self._started.popleft().result()

    def finish(self) -> None:
        """Complete every file that was begun."""
        while self._started:
            self._started.popleft().result()
        if self._video:
            self._video.finish()
            self._video = None

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        if self._video:
            self._video.abandon()


def _draw_picture(task: DecodedTask, file: Path, path: Path, answer: Answer) -> None:
    picture = drawn(for_viewing(decode(file, 3)[0]), task, answer)
    with writing(path.name):
        picture.save(path, "JPEG" if path.suffix.lower() in _STILLS[1:] else "PNG", quality=90)


class _DrawnVideo:
    """An H.264 copy of a video, with each frame at its own time."""

    def __init__(self, file: Path, path: Path) -> None:
        self._av, self._path = media.pyav(), path
        self._frames, self._rate = videos.read_frames(file), videos.frame_rate(file)
        with writing(path.name), contextlib.ExitStack() as stack:
            stack.callback(self._frames.close)
            content = stack.enter_context(path.open("wb"))
            self._container = stack.enter_context(self._av.open(content, "w", format="mp4"))
            try:
                self._stream = self._container.add_stream("h264", self._rate)
            except ValueError as error:
                raise UnavailableError(
                    "This PyAV has no H.264 encoder. Install its wheel, or leave --draw out."
                ) from error
            self._opened = stack.pop_all()
        self._last_tick, self._as_pixels = -1, videos.converter()

    def add(self, task: DecodedTask, answer: Answer) -> None:
        source = next(self._frames)
        pixels = np.asarray(drawn(Image.fromarray(self._as_pixels(source)), task, answer))
        height, width, _ = pixels.shape
        if height % 2 or width % 2:  # H.264 takes only even sizes.
            pixels = np.pad(pixels, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
        if self._last_tick < 0:
            codec = self._stream.codec_context
            codec.height, codec.width, _ = pixels.shape
            codec.time_base, codec.colorspace, codec.color_range = _TICK, _BT601, _LIMITED_RANGE
            codec.options, codec.thread_type = {"preset": "veryfast"}, "AUTO"
        frame = self._av.VideoFrame.from_ndarray(pixels, "rgb24")
        seconds = source.number / self._rate if source.seconds is None else source.seconds
        self._last_tick = max(round(seconds / _TICK), self._last_tick + 1)
        frame.pts, frame.time_base = self._last_tick, _TICK
        with writing(self._path.name):
            self._container.mux(self._stream.encode(frame))

    def finish(self) -> None:
        with writing(self._path.name), self._opened:
            self._container.mux(self._stream.encode(None))

    def abandon(self) -> None:
        with contextlib.suppress(OSError, self._av.FFmpegError):
            self._opened.close()
