"""Decodes a regular H.264 or HEVC stream on the GPU, and leaves its frames there.

These standards fix every decoded value, so the planes are those of the CPU's decoder. At anything
irregular this one is `Refused`, and the CPU's then judges the file. It calls the driver's library
itself, as neither FFmpeg nor PyNvVideoCodec tells of a frame that the GPU finds damaged. Some
damage within a frame of H.264 it does not find, though FFmpeg does.
"""

import ctypes
import weakref
from collections.abc import Callable
from ctypes import byref, c_void_p
from typing import Any, NamedTuple

import numpy as np

from trtsmith.errors import TrtsmithError
from trtsmith.runtime.cuda import check, driver
from trtsmith.runtime.deferred import Card
from trtsmith.runtime.memory import OwnedBuffer
from trtsmith.tasks.data.media import pyav
from trtsmith.tasks.gpu import nvcuvid as api
from trtsmith.tasks.gpu.nvcuvid import Refused
from trtsmith.tasks.gpu.planes import Chroma, Planes, colours_of

_DELAY = 4  # So many frames are being decoded while one is fetched.
_CONTAINERS = ("matroska", "mov", "mpegts")  # Their packets are whole frames, with their times.


class Surface(NamedTuple):
    """A decoded frame, with what `video_damage.py` reads of PyAV's."""

    planes: Planes
    pts: int
    is_corrupt: bool = False


class _Loan:
    """While it lives, its buffer is not used again."""


class Nvdec:
    def __init__(self, stream: Any, first: Any, card: Card) -> None:
        """`first` is the stream's first frame from the CPU's decoder. Ours must equal it."""
        codec, colours = stream.codec_context.codec.canonical_name, colours_of(first)
        if codec not in api.CODECS or not stream.container.format.name.startswith(_CONTAINERS):
            raise Refused("it is not H.264 or HEVC in MP4, MOV, MKV or TS")
        if not colours:
            raise Refused(f"its pixels are {first.format.name} of {first.width}x{first.height}")
        self._first, self._start, self._colours, self._card = first, first.pts, colours, card
        self._size, self._format = (first.height, first.width), list[Any]()
        self._filter = pyav().BitStreamFilterContext(f"{codec}_mp4toannexb", stream)
        self._parser, self._decoder, self._stream = c_void_p(), c_void_p(), None
        self._shown, self._idle = list[Surface](), list[OwnedBuffer]()
        self._fed = self._decoded = self._given = 0
        self._failure: BaseException | None = None
        self._settings = api.ParserSettings(
            api.CODECS[codec],
            surfaces=1,
            error_threshold=100,
            delay=_DELAY,
            on_format=api.OnFormat(self._guarded(self._on_format)),
            on_picture=api.OnPicture(self._guarded(self._on_picture)),
            on_shown=api.OnShown(self._guarded(self._on_shown)),
        )
        api.call("CreateVideoParser", byref(self._parser), byref(self._settings))

    def decode(self, packet: Any) -> list[Surface]:
        """Return the frames that are ready. None ends the stream."""
        if packet is None:
            self._parse(api.Packet(api.END_OF_STREAM))
        elif packet.is_discard or None in (packet.pts, self._start) or packet.pts < self._start:
            raise Refused("some of its frames are not shown")
        else:
            time, self._fed = packet.pts, self._fed + 1
            content = b"".join(map(bytes, self._filter.filter(packet)))
            self._parse(api.Packet(api.HAS_TIME | api.END_OF_PICTURE, len(content), content, time))
        if (self._given if packet is None else self._decoded) != self._fed:
            raise Refused("a packet did not give one frame")
        shown, self._shown = self._shown, []
        return shown

    def _parse(self, packet: Any) -> None:
        try:
            with self._card.context:
                api.call("ParseVideoData", self._parser, byref(packet))
        finally:
            if isinstance(self._failure, TrtsmithError):  # As when the GPU's memory is full.
                raise Refused(str(self._failure))
            if self._failure:
                raise self._failure

    def _guarded(self, handle: Callable[[Any], int | None]) -> Callable[..., int]:
        """No exception passes through the library."""

        def callback(_: Any, given: Any) -> int:
            try:
                return 0 if self._failure else handle(given) or 1
            except BaseException as error:
                self._failure = error
                return 0

        return callback

    def _on_format(self, pointer: Any) -> int:
        told = pointer.contents
        facts = [told.width, told.height, told.surfaces, *told.shown, *told.colours]
        is_plain = told.progressive and told.chroma == api.CHROMA_420 and not told.luma_bits
        if not is_plain or self._format not in ([], facts):
            raise Refused("it is interlaced, or its format changes")
        surfaces, (left, top, right, bottom) = min(told.surfaces + _DELAY, 32), told.shown
        if (bottom - top, right - left) != self._size:
            raise Refused("it is cropped in another way than on the CPU")
        if not self._format:
            settings = api.DecoderSettings(
                told.width, told.height, surfaces, told.codec, told.chroma
            )
            settings.target_height, settings.target_width = self._size
            settings.shown[:], settings.mapped_at_once = told.shown[:], 1
            api.call("CreateDecoder", byref(self._decoder), byref(settings))
            flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            self._format, self._stream = facts, check(driver.cuStreamCreate(flags))
        return surfaces

    def _on_picture(self, picture: int) -> None:
        api.call("DecodePicture", self._decoder, c_void_p(picture))
        self._decoded += 1

    def _on_shown(self, pointer: Any) -> None:
        if not pointer:
            return
        shown, (height, width), stream = pointer.contents, self._size, self._stream
        address, pitch, status = ctypes.c_ulonglong(), ctypes.c_uint(), api.Status()
        settings = api.MapSettings(progressive=1, stream=int(stream or 0))
        api.call(
            "MapVideoFrame64", self._decoder, shown.index, *map(byref, (address, pitch, settings))
        )
        try:
            size = pitch.value * height * 3 // 2
            buffer = self._idle.pop() if self._idle else OwnedBuffer(self._card.number, size)
            check(driver.cuMemcpyDtoDAsync(buffer.address, address.value, size, stream))
            check(driver.cuStreamSynchronize(stream))
            api.call("GetDecodeStatus", self._decoder, shown.index, byref(status))
        finally:
            api.call("UnmapVideoFrame64", self._decoder, address)
        if status.status != api.DECODED_WELL:
            raise Refused("a frame is damaged")
        weakref.finalize(loan := _Loan(), self._idle.append, buffer)
        chroma = Chroma(start := pitch.value * height, start + 1, pitch.value, 2)
        planes = Planes(
            loan,
            buffer.address,
            0,
            height,
            width,
            pitch.value,
            chroma=chroma,
            colours=self._colours,
        )
        if not self._given:
            self._require_equal(planes, shown.time)
        self._shown.append(Surface(planes, shown.time))
        self._given += 1

    def _require_equal(self, planes: Planes, time: int) -> None:
        height, width = self._size
        ours = np.empty((height * 3 // 2, planes.pitch), np.uint8)
        check(driver.cuMemcpyDtoH(ours.ctypes.data, planes.address, ours.nbytes))
        parts = ours[:height, :width], ours[height:, :width:2], ours[height:, 1:width:2]
        for part, plane in zip(parts, self._first.planes, strict=True):
            rows = np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)
            if time != self._start or not np.array_equal(part, rows[: plane.height, : plane.width]):
                raise Refused("its first frame is not that of the CPU's decoder")

    def close(self) -> None:
        with self._card.context:
            api.call("DestroyVideoParser", self._parser)
            if self._decoder:
                api.call("DestroyDecoder", self._decoder)
            if self._stream:
                check(driver.cuStreamDestroy(self._stream))
        self._settings = None  # Its callbacks refer to this, and would keep the frames' memory.
