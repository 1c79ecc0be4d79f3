"""Images and the frames of videos, decoded and prepared on threads."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trtsmith.core.files import Readable
from trtsmith.errors import InputError
from trtsmith.tasks.data import videos
from trtsmith.tasks.data.ahead import in_order, read_ahead
from trtsmith.tasks.data.images import decode
from trtsmith.tasks.data.preparing import MOST_ON_GPU, Preparer, Unsuited
from trtsmith.tasks.gpu import jpeg, planes
from trtsmith.tasks.gpu.fitting import Fitted
from trtsmith.tasks.gpu.nvdec import Surface
from trtsmith.tasks.steps.placement import Placement

_FRAMES_AHEAD = 4
_GPU_DECODERS, _AT_ONCE = 4, 64  # Each is given so many JPEGs.


class Picture(NamedTuple):
    file: Readable
    details: Mapping[str, Any]  # Which of a video's frames it is.
    pixels: np.ndarray | Fitted  # As the model takes them, but with the channels last.
    placement: Placement | None
    decoder: str = "the CPU"


class Damage(NamedTuple):
    file: Readable
    error: InputError


Found = Generator[Picture | Damage, None, None]


def read_images(files: Sequence[Readable], preparer: Preparer, gpu_decodes: bool) -> Found:
    if gpu_decodes and preparer.card and preparer.channels == 3:
        return _through_nvjpeg(files, preparer)
    if len(files) == 1:  # No thread is started.
        return (_image(file, preparer) for file in files)
    return in_order(partial(_image, file, preparer) for file in files)


def _plain_jpeg(file: Readable, preparer: Preparer) -> jpeg.Jpeg | None:
    found = jpeg.read(file) if preparer.card and preparer.channels == 3 else None
    return found if found and preparer.suits_gpu(found.size) else None


def _image(file: Readable, preparer: Preparer) -> Picture | Damage:
    plain = _plain_jpeg(file, preparer)
    if plain and preparer.card and (decoded := jpeg.on_the_cpu(plain, preparer.card)):
        return _prepared(file, preparer.planes, decoded)
    try:
        values, white = decode(file, preparer.channels)
    except InputError as error:
        return Damage(file, error)
    return _prepared(file, preparer.image, values, white)


def _prepared(file: Readable, prepare: Callable[..., Any], *given: Any) -> Picture | Damage:
    try:
        return Picture(file, {}, *prepare(*given))
    except Unsuited as error:
        return Damage(file, InputError(f"'{file}': {error}"))


def _through_nvjpeg(files: Sequence[Readable], preparer: Preparer) -> Found:
    """Plain JPEGs are read on threads, and decoded in lots. The CPU decodes what is left."""

    def read(file: Readable) -> tuple[Readable, Any]:
        return file, _plain_jpeg(file, preparer) or _image(file, preparer)

    def lots() -> Generator[list[tuple[Readable, Any]], None, None]:
        lot, pixels = list[tuple[Readable, Any]](), 0
        with contextlib.closing(in_order(partial(read, file) for file in files)) as found:
            for file, each in found:
                lot.append((file, each))
                is_jpeg = isinstance(each, jpeg.Jpeg)
                pixels += each.size[0] * each.size[1] if is_jpeg else MOST_ON_GPU // 8
                if len(lot) == _AT_ONCE or pixels > MOST_ON_GPU:
                    yield lot
                    lot, pixels = [], 0
        yield lot

    def decoded(lot: list[tuple[Readable, Any]]) -> list[Picture | Damage]:
        assert preparer.card is not None
        plain = [each for _, each in lot if isinstance(each, jpeg.Jpeg)]
        results = iter(jpeg.on_the_gpu(plain, preparer.card) if plain else ())
        return [finished(f, next(results)) if isinstance(e, jpeg.Jpeg) else e for f, e in lot]

    def finished(file: Readable, result: planes.Planes | None) -> Picture | Damage:
        if result is None:
            return _image(file, preparer)
        found = _prepared(file, preparer.planes, result)
        return found._replace(decoder="nvJPEG") if isinstance(found, Picture) else found

    with (
        contextlib.closing(lots()) as given,
        contextlib.closing(
            in_order((partial(decoded, lot) for lot in given), _GPU_DECODERS, _GPU_DECODERS)
        ) as done,
    ):
        yield from itertools.chain.from_iterable(done)


def read_videos(
    files: Sequence[Path], preparer: Preparer, most: int | None, gpu_decodes: bool
) -> Found:
    """Decode on one thread, as a video can only be read in order. `most` is for each file."""
    card = preparer.card if preparer.channels == 3 else None

    def frames_of(file: Path) -> Generator[videos.Frame, None, None]:
        def refused(why: str, done: int) -> None:
            after = f" from frame {done} on" * bool(done)
            preparer.note(f"The CPU decodes '{file.name}'{after}, as {why}.")

        if card and gpu_decodes:
            return videos.read_on_the_gpu(file, card, refused)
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
