"""Plain colour JPEGs, decoded straight into memory that the GPU reads. Pillow takes all others."""

import contextlib
import functools
import importlib.util
import io
import os
import queue
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from PIL import ExifTags, Image

from trtsmith.core.files import InMemory, Readable
from trtsmith.errors import UnavailableError
from trtsmith.runtime.cuda import check, driver
from trtsmith.runtime.deferred import Card
from trtsmith.tasks.data.images import quietly
from trtsmith.tasks.gpu.planes import Planes, Turn, empty_pixels

_FRAMES, _METADATA, _ADOBE, _SCAN = (0xC0, 0xC1, 0xC2), 0xE1, 0xEE, 0xDA  # JPEG's markers.
_MOST_BYTES = 1 << 25
_TURNS = {  # By EXIF's orientation.
    2: Turn(False, False, True), 3: Turn(False, True, True), 4: Turn(False, True, False),
    5: Turn(True, False, False), 6: Turn(True, False, True), 7: Turn(True, True, True),
    8: Turn(True, True, False),
}  # fmt: skip


class Jpeg(NamedTuple):
    content: bytes
    size: tuple[int, int]
    turn: Turn


def read(file: Readable, most_pixels: int) -> Jpeg | None:
    """Pillow's reading of a header holds the interpreter's lock for longer than all the rest."""
    content = _content(file)
    # The decoders would finish a file that is cut off in grey.
    if not (content.startswith(b"\xff\xd8") and content.endswith(b"\xff\xd9")):
        return None
    at, starts = 2, dict[int, int]()
    while _SCAN not in starts:
        if at + 10 > len(content) or content[at] != 0xFF:
            return None
        starts.setdefault(content[at + 1], at + 4)
        at += 2 + (content[at + 2] << 8) + content[at + 3]
    if _ADOBE in starts or len(frames := [starts[n] for n in _FRAMES if n in starts]) != 1:
        return None
    bits, height, width, channels = struct.unpack_from(">BHHB", content, frames[0])
    turn = _turn(content) if _METADATA in starts else Turn()
    is_plain = (bits, channels) == (8, 3) and 0 < height * width <= most_pixels
    return Jpeg(content, (height, width), turn) if is_plain and turn else None


def _content(file: Readable) -> bytes:
    if isinstance(file, InMemory):
        return file.content if isinstance(file.content, bytes) else b""
    if str(file).lower().endswith((".jpg", ".jpeg", ".jfif")):
        with contextlib.suppress(OSError):  # `open` lets go of the lock twice as often.
            handle = os.open(file, os.O_RDONLY | getattr(os, "O_BINARY", 0))
            try:
                size = os.fstat(handle).st_size
                return os.read(handle, size) if size <= _MOST_BYTES else b""
            finally:
                os.close(handle)
    return b""


def _turn(content: bytes) -> Turn | None:
    with contextlib.suppress(Exception), quietly(), Image.open(io.BytesIO(content)) as stored:
        return _TURNS.get(stored.getexif().get(ExifTags.Base.Orientation, 1), Turn())
    return None


def on_the_cpu(jpegs: Sequence[Jpeg], card: Card) -> list[Planes | None]:
    """Decode with libjpeg-turbo, as Pillow does. None stands for one that it refuses."""
    try:
        from imagecodecs import jpeg8_decode
    except ImportError:  # The install that only runs engines has just Pillow.
        return [None] * len(jpegs)

    def decoded(jpeg: Jpeg) -> Planes | None:
        planes = empty_pixels(card, (*jpeg.size, 3), jpeg.turn)
        with contextlib.suppress(RuntimeError, ValueError):
            jpeg8_decode(jpeg.content, outcolorspace="RGB", out=planes.owner)
            return planes
        return None

    return list(map(decoded, jpegs))


def has_gpu_decoder() -> bool:
    return bool(
        importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nvimgcodec")
    )


def on_the_gpu(jpegs: Sequence[Jpeg], card: Card) -> list[Planes | None]:
    """Decode with nvJPEG, whose pixels are slightly other."""
    if not jpegs:
        return []
    with card.context, _decoder(card.number) as decoder:
        images, found = decoder([jpeg.content for jpeg in jpegs]), list[Planes | None]()
    for jpeg, image in zip(jpegs, images, strict=True):
        told = image.__cuda_array_interface__ if image is not None else {}
        if told.get("shape") != (*jpeg.size, 3):
            found.append(None)
            continue
        pitch = told["strides"][0] if told.get("strides") else 3 * jpeg.size[1]
        found.append(Planes(image, told["data"][0], 0, *jpeg.size, pitch, jpeg.turn))
    return found


class _Decoder:
    """It serves one thread at a time, and is kept, as it is slow to make."""

    def __init__(self, gpu: int) -> None:
        try:
            from nvidia import nvimgcodec as library

            kinds = library.BackendKind.HW_GPU_ONLY, library.BackendKind.HYBRID_CPU_GPU
            backends = [library.Backend(kind) for kind in kinds]
            self._decoder = library.Decoder(gpu, backends=backends, options=":fancy_upsampling=1")
        except (ImportError, RuntimeError) as error:
            raise UnavailableError(
                f"The GPU cannot decode JPEGs here: {error}. Install 'trtsmith[gpu-jpeg]', or "
                "add --decoder cpu."
            ) from error
        self._settings = library.DecodeParams(apply_exif_orientation=False)
        self._stream = check(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def __call__(self, contents: list[bytes]) -> list[Any]:
        try:
            images = self._decoder.decode(
                contents, params=self._settings, cuda_stream=int(self._stream)
            )
        except RuntimeError:
            images = [None] * len(contents)
        check(driver.cuStreamSynchronize(self._stream))
        return images


@functools.cache
def _idle(gpu: int) -> "queue.SimpleQueue[_Decoder]":
    return queue.SimpleQueue()


@contextlib.contextmanager
def _decoder(gpu: int) -> Iterator[_Decoder]:
    try:
        decoder = _idle(gpu).get_nowait()
    except queue.Empty:
        decoder = _Decoder(gpu)
    yield decoder
    _idle(gpu).put(decoder)
