"""A batch of pictures that `kernels.cu` scales and normalises, straight into an engine's input."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtsmith.runtime.cuda import check, driver
from trtsmith.runtime.deferred import Card, Deferred
from trtsmith.tasks.gpu.launching import aligned, launch
from trtsmith.tasks.gpu.planes import Planes
from trtsmith.tasks.steps import resampling
from trtsmith.tasks.steps.placement import Placement, Span

_FETCHING_THREADS = 4096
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
            places[key], end = end, end + aligned(table.nbytes)
        self._orders, self._address = fitter.card.pinned.take((end,), np.dtype(np.uint8))
        memory, end = self._orders.data, aligned(end)
        for key, table in tables.items():
            memory[places[key] : places[key] + table.nbytes] = table.tobytes()
        fields = [0, height, width, channels, fitter.channels_last, self.dtype.itemsize]
        fields += places[id(fitter.levels)], fitter.method == "opencv"
        fields += np.resize(fitter.order, 4).tolist() + np.resize(fitter.padding, 4).tolist()
        for _, planes, rows, columns, _ in pictures:
            fields += planes.address, planes.pinned_bytes, end, planes.height, planes.width
            fields += planes.pitch, *planes.turn, *planes.chroma, *planes.colours
            fields += places[id(rows)], rows.shape[1] - 1, places[id(columns)], columns.shape[1] - 1
            end += aligned(planes.pinned_bytes)
        self._fields = self._orders[: 8 * len(fields)].view(np.int64)
        self._fields[:], self._bytes = fields, end

    def __getitem__(self, rows: Sequence[int]) -> "Pictures":
        return Pictures([self._pictures[row] for row in rows])

    def write(self, target: int, stream: Any, spare: Callable[[int], int]) -> Any:
        self._fields[0], address = target, spare(self._bytes)
        check(driver.cuMemcpyHtoDAsync(address, self._address, self._orders.size, stream))
        for kernel, threads in (("fetch", _FETCHING_THREADS), ("fit", self._area)):
            launch(self._fitter.card.context, kernel, threads, len(self), address, stream)
        return self
