"""An 8-bit picture in memory that the GPU reads: pinned, or its own."""

import functools
from typing import Any, NamedTuple

import numpy as np

from trtsmith.runtime.deferred import Card
from trtsmith.tasks.data.media import pyav

_BYTE = np.dtype(np.uint8)
# The weights of red and of blue in luma, by FFmpeg's number for the matrix. Else they are BT.601's.
_WEIGHTS = {1: (0.2126, 0.0722), 9: (0.2627, 0.0593)}
_FULL_RANGE, _TRIAL_SIDE = 2, 64


class Turn(NamedTuple):
    """Makes a stored picture upright: its axes are swapped first."""

    swaps: bool = False
    flips_rows: bool = False
    flips_columns: bool = False

    def applied(self, pixels: np.ndarray) -> np.ndarray:
        pixels = pixels.swapaxes(0, 1) if self.swaps else pixels
        return pixels[:: -1 if self.flips_rows else 1, :: -1 if self.flips_columns else 1]


class Colours(NamedTuple):
    """Takes YUV to RGB. But for `black`, these are in units of 1 / 8192."""

    black: int = 0
    gain: int = 0
    red_v: int = 0
    green_u: int = 0
    green_v: int = 0
    blue_u: int = 0


class Chroma(NamedTuple):
    """Where the colours of a YUV 4:2:0 picture lie, in bytes."""

    blue: int = 0
    red: int = 0
    pitch: int = 0
    step: int = 0


class Planes(NamedTuple):
    owner: Any  # It keeps the memory.
    address: int
    pinned_bytes: int  # 0 if it is on the GPU.
    height: int
    width: int
    pitch: int
    turn: Turn = Turn()
    chroma: Chroma = Chroma()
    colours: Colours = Colours()

    @property
    def size(self) -> tuple[int, int]:
        """Its height and width when it is upright."""
        return (self.width, self.height) if self.turn.swaps else (self.height, self.width)


def empty_pixels(card: Card, shape: tuple[int, ...], turn: Turn) -> Planes:
    """Its `owner` is the array to fill."""
    array, address = card.pinned.take(shape, _BYTE)
    return Planes(array, address, array.nbytes, shape[0], shape[1], array.strides[0], turn)


def of_pixels(card: Card, pixels: np.ndarray) -> Planes:
    planes = empty_pixels(card, pixels.shape, Turn())
    np.copyto(planes.owner, pixels)
    return planes


def of_frame(card: Card, frame: Any, colours: Colours) -> Planes:
    """Take a frame of PyAV's as it was decoded, which is half the bytes of RGB."""
    luma, blue, red = parts = [np.frombuffer(plane, _BYTE) for plane in frame.planes]
    array, address = card.pinned.take((luma.size + blue.size + red.size,), _BYTE)
    np.concatenate(parts, out=array)
    pitch, chroma_pitch, _ = (plane.line_size for plane in frame.planes)
    chroma = Chroma(luma.size, luma.size + blue.size, chroma_pitch, 1)
    shape = frame.height, frame.width
    return Planes(array, address, array.size, *shape, pitch, Turn(), chroma, colours)


def colours_of(frame: Any) -> Colours | None:
    """Return the numbers with which the GPU makes of this frame the very pixels that PyAV does."""
    if frame.format.name not in ("yuv420p", "yuvj420p") or frame.height % 2 or frame.width % 2:
        return None
    return _proven(frame.format.name, frame.colorspace, frame.color_range)


@functools.cache
def _proven(form: str, matrix: int, levels: int) -> Colours | None:
    """Try them on noise, as FFmpeg's rounding depends on its version and on the processor."""
    red, blue = _WEIGHTS.get(matrix, (0.299, 0.114))
    is_full = levels == _FULL_RANGE or form == "yuvj420p"
    red_v, blue_u = (2 * (1 - each) * (1 if is_full else 255 / 224) for each in (red, blue))
    green_u, green_v = (-each / (1 - red - blue) for each in (blue_u * blue, red_v * red))
    factors = 1 if is_full else 255 / 219, red_v, green_u, green_v, blue_u
    found = Colours(0 if is_full else 16, *(round(8192 * each) for each in factors))
    frame, random, noise = (
        pyav().VideoFrame(_TRIAL_SIDE, _TRIAL_SIDE, form),
        np.random.default_rng(0),
        [],
    )
    frame.colorspace, frame.color_range = matrix, levels
    for plane in frame.planes:
        plane.update(values := random.integers(0, 256, (plane.height, plane.line_size), _BYTE))
        noise.append(8 * values[:, : plane.width].astype(int))
    grey = (noise[0] - 8 * found.black) * found.gain >> 16
    u, v = (each.repeat(2, 0).repeat(2, 1) - 1024 for each in noise[1:])
    green = (u * found.green_u >> 16) + (v * found.green_v >> 16)
    ours = grey[..., None] + np.dstack([v * found.red_v >> 16, green, u * found.blue_u >> 16])
    theirs = frame.reformat(format="rgb24").to_ndarray()
    return found if np.array_equal(ours.clip(0, 255), theirs) else None
