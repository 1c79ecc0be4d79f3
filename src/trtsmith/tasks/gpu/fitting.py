"""A batch of pictures that `kernels.cu` scales and normalises, straight into an engine's input."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trtsmith.runtime.cuda import Context, check, driver
from trtsmith.runtime.deferred import Card, Deferred
from trtsmith.tasks.gpu.planes import Planes
from trtsmith.tasks.steps import resampling
from trtsmith.tasks.steps.placement import Placement, Span

_THREADS, _FETCHING_BLOCKS = 256, 16
_BATCH_FIELDS, _PICTURE_FIELDS = 16, 23


class Fitter(NamedTuple):
    """What all pictures of a run share."""

    card: Card
    method: str
    channels_last: bool
    order: Sequence[int]  # The input's channel for each of the picture's.
    padding: Sequence[int]
    levels: np.ndarray  # For each channel of the input, the value of each of the 256 levels.

    def fitted(self, planes: Planes, placement: Placement) -> "Fitted":
        rows, columns = _table(placement.rows, self.method), _table(placement.columns, self.method)
        return Fitted(self, planes, rows, columns, (len(rows), len(columns), len(self.order)))


class Fitted(NamedTuple):
    """A picture, and how it is to be scaled."""

    fitter: Fitter
    planes: Planes
    rows: np.ndarray
    columns: np.ndarray
    shape: tuple[int, int, int]


@functools.lru_cache(1024)
def _table(span: Span, method: str) -> np.ndarray:
    """For each place of the canvas, the first pixel that counts or else -1, and the weights."""
    places = np.arange(span.canvas)
    if method == "opencv":
        first, _, weight = resampling.neighbours(span, places)
        weights = np.column_stack([resampling.UNIT - weight, weight])
    else:
        first, weights = resampling.band(span, places, method == "bicubic")
    first = np.where(resampling.inside(span, places), first, -1)
    return np.column_stack([first, weights]).astype(np.int32)


class Pictures(Deferred):
    def __init__(self, pictures: Sequence[Fitted]) -> None:
        """They have one shape. All that needs no stream is done here, on the reader's thread."""
        self._pictures, self._fitter = pictures, pictures[0].fitter
        fitter, (height, width, channels) = self._fitter, pictures[0].shape
        axes = (height, width, channels) if fitter.channels_last else (channels, height, width)
        self.shape, self.dtype, self._area = (
            (len(pictures), *axes),
            fitter.levels.dtype,
            height * width,
        )
        tables = {id(t): t for each in pictures for t in (fitter.levels, each.rows, each.columns)}
        end, places = 8 * (_BATCH_FIELDS + _PICTURE_FIELDS * len(pictures)), dict[int, int]()
        for key, table in tables.items():
            places[key], end = end, end + _aligned(table.nbytes)
        self._orders, self._address = fitter.card.pinned.take((end,), np.dtype(np.uint8))
        memory, end = self._orders.data, _aligned(end)
        for key, table in tables.items():
            memory[places[key] : places[key] + table.nbytes] = table.tobytes()
        fields = [0, height, width, channels, fitter.channels_last, self.dtype.itemsize]
        fields += places[id(fitter.levels)], fitter.method == "opencv"
        fields += np.resize(fitter.order, 4).tolist() + np.resize(fitter.padding, 4).tolist()
        for _, planes, rows, columns, _ in pictures:
            fields += planes.address, planes.pinned_bytes, end, planes.height, planes.width
            fields += planes.pitch, *planes.turn, *planes.chroma, *planes.colours
            fields += places[id(rows)], rows.shape[1] - 1, places[id(columns)], columns.shape[1] - 1
            end += _aligned(planes.pinned_bytes)
        self._fields = self._orders[: 8 * len(fields)].view(np.int64)
        self._fields[:], self._bytes = fields, end

    def __getitem__(self, rows: Sequence[int]) -> "Pictures":
        return Pictures([self._pictures[row] for row in rows])

    def write(self, target: int, stream: Any, spare: Callable[[int], int]) -> Any:
        self._fields[0], address = target, spare(self._bytes)
        check(driver.cuMemcpyHtoDAsync(address, self._address, self._orders.size, stream))
        blocks = _FETCHING_BLOCKS, -(-self._area // _THREADS)
        for kernel, count in zip(_kernels(self._fitter.card.context), blocks, strict=True):
            grid, arguments = (count, len(self), 1), ((address,), (ctypes.c_void_p,))
            check(driver.cuLaunchKernel(kernel, *grid, _THREADS, 1, 1, 0, stream, arguments, 0))
        return self


def _aligned(size: int) -> int:
    return -(-size // 256) * 256


@functools.cache
def _kernels(context: Context) -> list[Any]:
    """The driver compiles them for its GPU, and keeps the result in its own cache."""
    module = check(
        driver.cuModuleLoadData(Path(__file__).with_name("kernels.ptx").read_bytes() + b"\0")
    )
    return [check(driver.cuModuleGetFunction(module, name)) for name in (b"fetch", b"fit")]
