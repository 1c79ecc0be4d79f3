"""Images and the frames of videos as batches, which are decoded and prepared on threads."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trtsmith.core.files import Readable
from trtsmith.errors import InputError
from trtsmith.tasks.data import videos
from trtsmith.tasks.data.ahead import in_order, read_ahead
from trtsmith.tasks.data.images import Preparer, Unsuited, decode
from trtsmith.tasks.data.layout import Layout
from trtsmith.tasks.steps.placement import Placement

_BATCHES_AHEAD, _FRAMES_AHEAD = 1, 4


class Picture(NamedTuple):
    file: Readable
    details: Mapping[str, Any]  # Which of a video's frames it is.
    pixels: np.ndarray  # As the model takes them, but with the channels last.
    placement: Placement | None


class Damage(NamedTuple):
    file: Readable
    error: InputError


Job = Callable[[], Picture | Damage]


def image_jobs(files: Sequence[Readable], preparer: Preparer) -> Generator[Job, None, None]:
    def read(file: Readable) -> Picture | Damage:
        try:
            values, white = decode(file, preparer.channels)
        except InputError as error:
            return Damage(file, error)
        try:
            return Picture(file, {}, *preparer.image(values, white))
        except Unsuited as error:
            return Damage(file, InputError(f"'{file}': {error}"))

    return (partial(read, file) for file in files)


def frame_jobs(
    files: Sequence[Path], preparer: Preparer, most: int | None
) -> Generator[Job, None, None]:
    """Decode on one thread, as a video can only be read in order. `most` is for each file."""

    def prepare(file: Path, frame: videos.Frame) -> Picture:
        details = {"frame": frame.number, "time": frame.seconds}
        return Picture(file, details, *preparer.frame(frame.pixels))

    def jobs() -> Generator[Job, None, None]:
        for file in files:
            try:
                with contextlib.closing(videos.read_frames(file, most)) as frames:
                    yield from (partial(prepare, file, frame) for frame in frames)
            except InputError as error:
                yield partial(Damage, file, error)

    return read_ahead(jobs(), _FRAMES_AHEAD)


def picture_batches(
    jobs: Generator[Job, None, None],
    is_one: bool,
    layout: Layout,
    damaged: Callable[[Readable, InputError], None],
) -> Generator[tuple[np.ndarray, list[Picture]], None, None]:
    """Yield batches of neighbours that have one size. `damaged` raises, or lets a file go.

    If there `is_one` picture, no thread is started.
    """

    def stacked(group: list[Picture]) -> Iterator[tuple[np.ndarray, list[Picture]]]:
        # TensorRT-RTX compiles for each new batch size, so a short group goes one by one.
        whole = len(group) == layout.batch or layout.least_batch > 1
        for part in [group] if whole and group else ([each] for each in group):
            rows = [layout.arranged(each.pixels[None]) for each in part]
            samples = np.empty((len(rows), *rows[0].shape[1:]), np.result_type(*rows))
            yield np.concatenate(rows, out=samples), part

    def batches() -> Generator[tuple[np.ndarray, list[Picture]], None, None]:
        group: list[Picture] = []
        with (
            contextlib.closing(jobs),
            contextlib.closing((job() for job in jobs) if is_one else in_order(jobs)) as found,
        ):
            try:
                for each in found:
                    if isinstance(each, Damage):
                        damaged(*each)
                        continue
                    if group and group[0].pixels.shape != each.pixels.shape:
                        yield from stacked(group)
                        group = []
                    group.append(each)
                    if len(group) == layout.batch:
                        yield from stacked(group)
                        group = []
            except InputError:  # The pictures before a bad one are still run.
                yield from stacked(group)
                raise
        yield from stacked(group)

    return batches() if is_one else read_ahead(batches(), _BATCHES_AHEAD)
