"""The few structures and functions of the driver's video library that `nvdec.py` needs."""

import ctypes
import functools
import sys
from ctypes import POINTER, c_int, c_longlong, c_short, c_ubyte, c_uint, c_ulong, c_void_p
from typing import Any

CODECS = {"h264": 4, "hevc": 8}
CHROMA_420, DECODED_WELL = 1, 2
END_OF_STREAM, HAS_TIME, END_OF_PICTURE = 1, 2, 8


class Refused(Exception):
    """The GPU's decoder does not go on with this video."""


def _structure(name: str, **fields: Any) -> Any:
    """Each ends with more zeros than any version reserves."""
    listed = [*fields.items(), ("reserved", c_void_p * 40)]
    return type(name, (ctypes.Structure,), {"_fields_": listed})


# fmt: off
Format = _structure(
    "CUVIDEOFORMAT", codec=c_int, rate=c_uint * 2, progressive=c_ubyte, luma_bits=c_ubyte,
    chroma_bits=c_ubyte, surfaces=c_ubyte, width=c_uint, height=c_uint, shown=c_int * 4,
    chroma=c_int, bit_rate=c_uint, aspect=c_int * 2, colours=c_ubyte * 4,
)
Shown = _structure("CUVIDPARSERDISPINFO", index=c_int, fields=c_int * 3, time=c_longlong)
OnFormat, OnPicture, OnShown = (
    ctypes.CFUNCTYPE(c_int, c_void_p, kind) for kind in (POINTER(Format), c_void_p, POINTER(Shown))
)
ParserSettings = _structure(
    "CUVIDPARSERPARAMS", codec=c_int, surfaces=c_uint, clock=c_uint, error_threshold=c_uint,
    delay=c_uint, unused=c_uint * 5, user=c_void_p, on_format=OnFormat, on_picture=OnPicture,
    on_shown=OnShown,
)
Packet = _structure(
    "CUVIDSOURCEDATAPACKET", flags=c_ulong, size=c_ulong, content=ctypes.c_char_p, time=c_longlong
)
DecoderSettings = _structure(
    "CUVIDDECODECREATEINFO", width=c_ulong, height=c_ulong, surfaces=c_ulong, codec=c_int,
    chroma=c_int, unused=c_ulong * 6, shown=c_short * 4, output=c_int * 2, target_width=c_ulong,
    target_height=c_ulong, mapped_at_once=c_ulong,
)
MapSettings = _structure("CUVIDPROCPARAMS", progressive=c_int, unused=c_int * 13, stream=c_void_p)
Status = _structure("CUVIDGETDECODESTATUS", status=c_int)
Abilities = _structure(
    "CUVIDDECODECAPS", codec=c_int, chroma=c_int, unused=c_uint * 4, is_supported=c_ubyte,
    decoders=c_ubyte,
)
# fmt: on


@functools.cache
def _library() -> Any:
    try:
        return ctypes.CDLL("nvcuvid.dll" if sys.platform == "win32" else "libnvcuvid.so.1")
    except OSError:
        return None


def is_present() -> bool:
    return _library() is not None


def call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cuvid{name}")(*arguments):
        raise Refused(f"cuvid{name} gave error {status}")


def decoders_for(codec: str) -> int:
    """Count those of the current GPU. An old driver says 0."""
    call("GetDecoderCaps", ctypes.byref(abilities := Abilities(CODECS[codec], CHROMA_420)))
    return abilities.decoders
