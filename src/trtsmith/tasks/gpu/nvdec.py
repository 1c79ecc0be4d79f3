"""Decodes a regular H.264 or HEVC stream on the GPU, and leaves its frames there.

These standards fix every decoded value, so the planes are those of the CPU's decoder. At anything
irregular this one is `Refused`, and the CPU's then judges the file. It calls the driver's library
itself, as neither FFmpeg nor PyNvVideoCodec tells of a frame that the GPU finds damaged. Some
damage within a frame of H.264 it does not find, though FFmpeg does.
"""

import collections
import ctypes
import weakref
from collections.abc import Callable, Iterable, Iterator
from ctypes import byref, c_void_p
from typing import Any, NamedTuple

import numpy as np

from trtsmith.errors import TrtsmithError
from trtsmith.runtime.cuda import Context, check, driver
from trtsmith.runtime.deferred import Card
from trtsmith.runtime.memory import OwnedBuffer, free_bytes
from trtsmith.tasks.gpu import nvcuvid as api
from trtsmith.tasks.gpu.nvcuvid import Refused
from trtsmith.tasks.gpu.planes import Chroma, Planes, colours_of
from trtsmith.tasks.gpu.segments import Read, Segments

_DELAY = 4  # So many frames are being decoded while one is fetched.
_CONTAINERS = ("matroska", "mov", "mpegts")  # Their packets are whole frames, with their times.
_WIDEST = 4  # More decoders would give frames faster than Python takes them.
_MOST_BYTES, _MOST_FRAMES = 3 << 30, 2048  # That wait, and at most a quarter of the free memory.
_BLOCK = 16  # Frames, in one allocation.
_IDLE = 8  # Decoders.


class Surface(NamedTuple):
    """A decoded frame, with what `video_damage.py` reads of PyAV's."""

    planes: Planes
    pts: int
    is_corrupt: bool = False


class Nvdec:
    def __init__(self, stream: Any, first: Any, card: Card, videos: int) -> None:
        """`first` is the stream's first frame from the CPU's decoder. Ours must equal it.

        So many `videos` share the GPU's decoders.
        """
        codec, colours = stream.codec_context.codec.canonical_name, colours_of(first)
        if codec not in api.CODECS or not stream.container.format.name.startswith(_CONTAINERS):
            raise Refused("it is not H.264 or HEVC in MP4, MOV, MKV or TS")
        if not colours:
            raise Refused(f"its pixels are {first.format.name} of {first.width}x{first.height}")
        with card.context:
            width = max(min(api.decoders_for(codec) // videos, _WIDEST), 1)
            room = min(free_bytes() // 4, _MOST_BYTES) // videos
        size, self._first, self._is_proven = (first.height, first.width), first, False
        video = _Video(card, api.CODECS[codec], size, colours, [], collections.deque())
        ahead = min(room // (size[0] * size[1] * 3 // 2), _MOST_FRAMES)
        self._card, self._segments = card, Segments(stream, lambda: _Parser(video), width, ahead)

    def packets(self, demuxed: Iterable[Any]) -> Iterator[Read]:
        return self._segments.packets(demuxed)

    def decode(self, packet: Read | None) -> list[Surface]:
        """Return the frames that are ready. None ends the stream."""
        start = self._first.pts
        if packet and (packet.is_discard or None in (packet.pts, start) or packet.pts < start):
            raise Refused("some of its frames are not shown")
        if (frames := self._segments.decode(packet)) and not self._is_proven:
            self._require_equal(frames[0])
            self._is_proven = True
        return frames

    def _require_equal(self, frame: Surface) -> None:
        (height, width), planes = frame.planes.size, frame.planes
        ours = np.empty((height * 3 // 2, planes.pitch), np.uint8)
        with self._card.context:
            check(driver.cuMemcpyDtoH(ours.ctypes.data, planes.address, ours.nbytes))
        parts = ours[:height, :width], ours[height:, :width:2], ours[height:, 1:width:2]
        for part, plane in zip(parts, self._first.planes, strict=True):
            rows = np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)
            is_equal = np.array_equal(part, rows[: plane.height, : plane.width])
            if frame.pts != self._first.pts or not is_equal:
                raise Refused("its first frame is not that of the CPU's decoder")

    def close(self) -> None:
        self._segments.close()


class _Video(NamedTuple):
    """What the parts of one video share."""

    card: Card
    codec: int
    size: tuple[int, int]
    colours: Any
    formats: list[tuple[int, ...]]  # That of the part which began first.
    free: collections.deque[tuple[OwnedBuffer, int]]  # Places for a frame.


class _Loan:
    """While it lives, its place is not used again."""

    def __init__(self, video: _Video, size: int) -> None:
        self._free, self._place = video.free, None
        try:
            self._place = video.free.pop()
        except IndexError:
            block = OwnedBuffer(video.card.number, _BLOCK * size)
            self._place, *others = ((block, block.address + n * size) for n in range(_BLOCK))
            video.free.extend(others)
        self.address = self._place[1]

    def __del__(self) -> None:
        if self._place:
            self._free.append(self._place)


class _Decoder:
    """It takes a fifth of a second to make and to destroy, so the engine keeps a few."""

    def __init__(self, card: Card, told: Any, surfaces: int, facts: tuple[int, ...]) -> None:
        left, top, right, bottom = told.shown
        settings = api.DecoderSettings(told.width, told.height, surfaces, told.codec, told.chroma)
        settings.target_height, settings.target_width = bottom - top, right - left
        settings.shown[:], settings.mapped_at_once = told.shown[:], 1
        self.facts, self.handle = facts, c_void_p()
        api.call("CreateDecoder", byref(self.handle), byref(settings))
        self.stream = check(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        weakref.finalize(self, _destroy, card.context, self.handle, self.stream).atexit = False


def _destroy(context: Context, handle: c_void_p, stream: Any) -> None:
    with context:
        api.call("DestroyDecoder", handle)
        check(driver.cuStreamDestroy(stream))


def _idle_decoder(card: Card, facts: tuple[int, ...]) -> _Decoder | None:
    for _ in range(len(card.idle)):
        try:
            decoder = card.idle.popleft()
        except IndexError:  # Another thread has taken it.
            break
        if decoder.facts == facts:
            return decoder
        card.idle.append(decoder)
    return None


class _Parser:
    """Decodes one part of a video."""

    def __init__(self, video: _Video) -> None:
        self._video, self._handle, self._shown = video, c_void_p(), list[Surface]()
        self._decoder: Any = None
        self._fed = self._decoded = self._given = 0
        self._failure: BaseException | None = None
        self._settings = api.ParserSettings(
            video.codec,
            surfaces=1,
            error_threshold=100,
            delay=_DELAY,
            on_format=api.OnFormat(self._guarded(self._on_format)),
            on_picture=api.OnPicture(self._guarded(self._on_picture)),
            on_shown=api.OnShown(self._guarded(self._on_shown)),
        )
        api.call("CreateVideoParser", byref(self._handle), byref(self._settings))

    def decode(self, content: bytes | None, time: int) -> list[Surface]:
        if content is None:
            self._parse(api.Packet(api.END_OF_STREAM))
        else:
            self._fed += 1
            self._parse(api.Packet(api.HAS_TIME | api.END_OF_PICTURE, len(content), content, time))
        if (self._given if content is None else self._decoded) != self._fed:
            raise Refused("a packet did not give one frame")
        if content is None and self._decoder:  # Only one that has ended well is used again.
            (idle := self._video.card.idle).append(self._decoder)
            self._decoder = None
            if len(idle) > _IDLE:
                idle.popleft()
        shown, self._shown = self._shown, []
        return shown

    def _parse(self, packet: Any) -> None:
        try:
            with self._video.card.context:
                api.call("ParseVideoData", self._handle, byref(packet))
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
        told, video = pointer.contents, self._video
        facts = told.codec, told.width, told.height, told.surfaces, *told.shown, *told.colours
        if not video.formats:
            video.formats.append(facts)
        is_plain = told.progressive and told.chroma == api.CHROMA_420 and not told.luma_bits
        if not is_plain or facts != video.formats[0]:
            raise Refused("it is interlaced, or its format changes")
        surfaces, (left, top, right, bottom) = min(told.surfaces + _DELAY, 32), told.shown
        if (bottom - top, right - left) != video.size:
            raise Refused("it is cropped in another way than on the CPU")
        if not self._decoder:
            idle = _idle_decoder(video.card, facts)
            self._decoder = idle or _Decoder(video.card, told, surfaces, facts)
        return surfaces

    def _on_picture(self, picture: int) -> None:
        api.call("DecodePicture", self._decoder.handle, c_void_p(picture))
        self._decoded += 1

    def _on_shown(self, pointer: Any) -> None:
        if not pointer:
            return
        shown, video = pointer.contents, self._video
        (height, width), decoder, stream = video.size, self._decoder.handle, self._decoder.stream
        address, pitch, status = ctypes.c_ulonglong(), ctypes.c_uint(), api.Status()
        settings = api.MapSettings(progressive=1, stream=int(stream))
        api.call("MapVideoFrame64", decoder, shown.index, *map(byref, (address, pitch, settings)))
        try:
            loan = _Loan(video, size := pitch.value * height * 3 // 2)
            check(driver.cuMemcpyDtoDAsync(loan.address, address.value, size, stream))
            check(driver.cuStreamSynchronize(stream))
            api.call("GetDecodeStatus", decoder, shown.index, byref(status))
        finally:
            api.call("UnmapVideoFrame64", decoder, address)
        if status.status != api.DECODED_WELL:
            raise Refused("a frame is damaged")
        chroma = Chroma(start := pitch.value * height, start + 1, pitch.value, 2)
        planes = Planes(
            loan, loan.address, 0, height, width, pitch.value, chroma=chroma, colours=video.colours
        )
        self._shown.append(Surface(planes, shown.time))
        self._given += 1

    def close(self) -> None:
        with self._video.card.context:
            api.call("DestroyVideoParser", self._handle)
        # The callbacks refer to this, and would keep the decoder and the frames' memory.
        self._settings = self._decoder = self._failure = None
