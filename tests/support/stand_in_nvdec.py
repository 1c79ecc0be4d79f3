"""Stands for the driver's video library, with FFmpeg's decoder. It needs the stand-in driver."""

import ctypes
import itertools

import av
import numpy as np

from trtsmith.runtime import cuda
from trtsmith.runtime.cuda import check
from trtsmith.tasks.gpu import nvcuvid


class Library:
    """It has four decoders. Those that are made and not yet destroyed are in `decoders`."""

    def __init__(self):
        self.parsers, self.decoders, self.made = {}, {}, 0
        self._handles = itertools.count(1)

    def cuvidGetDecoderCaps(self, abilities):
        abilities._obj.decoders = 4

    def cuvidCreateVideoParser(self, handle, settings):
        name = next(name for name, code in nvcuvid.CODECS.items() if code == settings._obj.codec)
        handle._obj.value = next(self._handles)
        self.parsers[handle._obj.value] = av.CodecContext.create(name, "r"), settings._obj

    def cuvidDestroyVideoParser(self, handle):
        del self.parsers[handle.value]

    def cuvidParseVideoData(self, handle, given):
        (codec, settings), given, packet = self.parsers[handle.value], given._obj, None
        if given.size:
            at = ctypes.c_void_p.from_buffer(given, type(given).content.offset)
            packet = av.Packet(ctypes.string_at(at, given.size))
            packet.pts = given.time
        frames = codec.decode(packet)
        if packet:
            told = nvcuvid.Format(settings.codec, progressive=1, surfaces=4, chroma=1)
            told.width, told.height = told.shown[2:] = codec.width, codec.height
            if not (settings.on_format(None, told) and settings.on_picture(None, 1)):
                return 1
        for frame in frames:
            self.parsers[index := next(self._handles)] = frame.to_ndarray(format="nv12")
            if not settings.on_shown(None, nvcuvid.Shown(index, time=frame.pts)):
                return 1
        return 0

    def cuvidCreateDecoder(self, handle, _):
        handle._obj.value = next(self._handles)
        self.decoders[handle._obj.value], self.made = 0, self.made + 1

    def cuvidDestroyDecoder(self, handle):
        del self.decoders[handle.value]

    def cuvidDecodePicture(self, handle, _):
        self.decoders[handle.value] += 1

    def cuvidMapVideoFrame64(self, _, index, address, pitch, settings):
        pixels = np.ascontiguousarray(self.parsers.pop(index))
        address._obj.value = at = int(check(cuda.driver.cuMemAlloc(pixels.nbytes)))
        pitch._obj.value, stream = pixels.shape[1], settings._obj.stream
        check(cuda.driver.cuMemcpyHtoDAsync(at, pixels.ctypes.data, pixels.nbytes, stream))
        check(cuda.driver.cuStreamSynchronize(stream))

    def cuvidGetDecodeStatus(self, _, __, status):
        status._obj.status = nvcuvid.DECODED_WELL

    def cuvidUnmapVideoFrame64(self, _, address):
        check(cuda.driver.cuMemFree(address.value))
