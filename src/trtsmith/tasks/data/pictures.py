"""Images and the frames of videos, decoded and prepared on threads."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trtsmith.core.files import Readable
from trtsmith.errors import InputError
from trtsmith.runtime.deferred import Card
from trtsmith.tasks.data import videos
from trtsmith.tasks.data.ahead import WORKERS, in_order, read_ahead
from trtsmith.tasks.data.images import decode
from trtsmith.tasks.data.preparing import MOST_ON_GPU, Prepared, Preparer, Unsuited
from trtsmith.tasks.gpu import jpeg, planes
from trtsmith.tasks.gpu.fitting import Fitted
from trtsmith.tasks.gpu.nvdec import Surface
from trtsmith.tasks.steps.placement import Placement

_FRAMES_AHEAD = 4
_READ = 32  # Files in a job. One thread reads, as more would fight over the interpreter's lock.
_CPU = "the CPU"

_Lot = list[tuple[Readable, jpeg.Jpeg | None]]


class _Decoder(NamedTuple):
    name: str
    decode: Callable[[Sequence[jpeg.Jpeg], Card], Sequence[planes.Planes | None]]
    files: int  # The most in one job,
    pixels: int  # unless they have so many of these.
    ahead: int  # Jobs.


_LIBJPEG = _Decoder(_CPU, jpeg.on_the_cpu, 8, 1 << 21, WORKERS + 4)
_NVJPEG = _Decoder("nvJPEG", jpeg.on_the_gpu, 128, 1 << 25, 2)


class Picture(NamedTuple):
    file: Readable
    details: Mapping[str, Any]  # Which of a video's frames it is.
    pixels: np.ndarray | Fitted  # As the model takes them, but with the channels last.
    placement: Placement | None
    decoder: str = _CPU


class Damage(NamedTuple):
    file: Readable
    error: InputError


Found = Generator[Picture | Damage, None, None]


def read_images(files: Sequence[Readable], preparer: Preparer, gpu_decodes: bool) -> Found:
    if len(files) == 1 and not gpu_decodes:  # No thread is started.
        return (_image(file, preparer) for file in files)
    if preparer.card and preparer.channels == 3:
        return _in_lots(files, preparer, _NVJPEG if gpu_decodes else _LIBJPEG)
    return in_order(partial(_image, file, preparer) for file in files)


def _image(file: Readable, preparer: Preparer) -> Picture | Damage:
    try:
        values, white = decode(file, preparer.channels)
    except InputError as error:
        return Damage(file, error)
    return _prepared(file, _CPU, preparer.image, values, white)


def _prepared(
    file: Readable, by: str, prepare: Callable[..., Prepared], *given: Any
) -> Picture | Damage:
    try:
        return Picture(file, {}, *prepare(*given), by)
    except Unsuited as error:
        return Damage(file, InputError(f"'{file}': {error}"))


def _in_lots(files: Sequence[Readable], preparer: Preparer, decoder: _Decoder) -> Found:
    """Read plain JPEGs, and decode them, several to a job: waking a thread costs more than a file.

    Any other picture is a job of its own for Pillow.
    """

    def read(some: Sequence[Readable]) -> _Lot:
        return [(file, jpeg.read(file, MOST_ON_GPU)) for file in some]

    def jobs(found: Iterable[_Lot]) -> Iterator[Callable[[], Sequence[Picture | Damage]]]:
        lot, pixels = _Lot(), 0
        for file, plain in itertools.chain.from_iterable(found):
            lot.append((file, plain))
            pixels += plain.size[0] * plain.size[1] if plain else decoder.pixels
            if len(lot) == decoder.files or pixels >= decoder.pixels:
                yield partial(decoded, lot)
                lot, pixels = [], 0
        yield partial(decoded, lot)

    def decoded(lot: _Lot) -> Sequence[Picture | Damage]:
        assert preparer.card is not None
        results = iter(decoder.decode([plain for _, plain in lot if plain], preparer.card))
        return [
            _prepared(file, decoder.name, preparer.planes, result)
            if plain and (result := next(results))
            else _image(file, preparer)
            for file, plain in lot
        ]

    reading = (partial(read, files[at : at + _READ]) for at in range(0, len(files), _READ))
    with (
        contextlib.closing(in_order(reading, 1, 1)) as found,
        contextlib.closing(in_order(jobs(found), WORKERS, decoder.ahead)) as done,
    ):
        yield from itertools.chain.from_iterable(done)


def read_videos(
    files: Sequence[Path], preparer: Preparer, most: int | None, gpu_decodes: bool, at_once: int
) -> Found:
    """Read the files in turn. `most` is for each, and so many such readers run `at_once`."""
    card = preparer.card if preparer.channels == 3 else None

    def frames_of(file: Path) -> Generator[videos.Frame, None, None]:
        def refused(why: str, done: int) -> None:
            after = f" from frame {done} on" * bool(done)
            preparer.note(f"The CPU decodes '{file.name}'{after}, as {why}.")

        if card and gpu_decodes:
            return videos.read_on_the_gpu(file, card, at_once, refused)
        return videos.read_frames(file, most)

    def picture(file: Path, frame: videos.Frame, pixels: Any) -> Picture:
        details = {"frame": frame.number, "time": frame.seconds}
        if isinstance(pixels, np.ndarray):
            return Picture(file, details, *preparer.frame(pixels))
        found = Picture(file, details, *preparer.planes(pixels._replace(turn=frame.turn), True))
        return found._replace(decoder="NVDEC") if isinstance(frame.stored, Surface) else found

    def unconverted(stored: Any) -> planes.Planes | None:
        if isinstance(stored, Surface):
            return stored.planes
        colours = planes.colours_of(stored) if card else None
        return planes.of_frame(card, stored, colours) if card and colours else None

    def jobs() -> Generator[Callable[[], Picture | Damage], None, None]:
        for file in files:
            try:
                with contextlib.closing(frames_of(file)) as frames:
                    convert = videos.converter()
                    for frame in frames:
                        yield partial(
                            picture, file, frame, unconverted(frame.stored) or convert(frame)
                        )
            except InputError as error:
                yield partial(Damage, file, error)

    with contextlib.closing(jobs() if card else read_ahead(jobs(), _FRAMES_AHEAD)) as given:
        yield from (job() for job in given) if card else in_order(given)
