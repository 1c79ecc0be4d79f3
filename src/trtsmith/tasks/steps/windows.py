"""Cuts a volume into overlapping windows of a model's size, and blends the results again.

The windows and their weights are those of MONAI's `sliding_window_inference`.
"""

import functools
import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trtsmith.core.files import writing

Corner = tuple[int, ...]

_DEVIATION, _LEAST_WEIGHT = 0.125, 1e-3  # The first is a share of the window's side.


@dataclass(frozen=True)
class Tiling:
    """A volume that is thinner than the window lies in its middle, between zeros."""

    size: Sequence[int]
    window: Sequence[int]
    overlap: float
    is_gaussian: bool

    @functools.cached_property
    def corners(self) -> list[Corner]:
        def starts(size: int, side: int) -> list[int]:
            step = max(int(side * (1 - self.overlap)), 1)
            return (
                [*range(0, size - side, step), size - side]
                if size > side
                else [-((side - size) // 2)]
            )

        return list(itertools.product(*map(starts, self.size, self.window)))

    @functools.cached_property
    def weights(self) -> np.ndarray:
        def bell(side: int) -> np.ndarray:
            return np.exp(-0.5 * ((np.arange(side) - (side - 1) / 2) / (_DEVIATION * side)) ** 2)

        if not self.is_gaussian:
            return np.ones(self.window, np.float32)
        product = functools.reduce(np.multiply.outer, map(bell, self.window))
        return np.maximum(product, _LEAST_WEIGHT).astype(np.float32)

    def shared(self, corner: Corner) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
        """Return what the volume and this window share, as seen from each."""
        ends = [
            (max(at, 0), min(at + side, size), at)
            for at, side, size in zip(corner, self.window, self.size, strict=True)
        ]
        return tuple(slice(a, b) for a, b, _ in ends), tuple(
            slice(a - at, b - at) for a, b, at in ends
        )

    def cut(self, volume: np.ndarray, batch: int) -> Iterator[tuple[np.ndarray, "Tiles"]]:
        """Yield batches of windows. The channels come last, here and there."""
        for start in range(0, len(self.corners), batch):
            corners = self.corners[start : start + batch]
            windows = np.zeros((len(corners), *self.window, volume.shape[-1]), volume.dtype)
            for window, (of, to) in zip(windows, map(self.shared, corners), strict=True):
                window[to] = volume[of]
            yield windows, Tiles(self, start)


class Tiles(NamedTuple):
    """The windows in one batch."""

    tiling: Tiling
    start: int


class Blender:
    """Takes one output of each window in turn. It holds only a slab that is one window thick."""

    def __init__(
        self, tiling: Tiling, channels: int, label: Callable[[np.ndarray], np.ndarray] | None
    ) -> None:
        """`label` makes labels of finished scores. Without it, the scores are kept on disk."""
        self._tiling, self._label, self._top = tiling, label, 0
        thickness, rest = min(tiling.window[0], tiling.size[0]), tiling.size[1:]
        self._sums = np.zeros(
            (channels + 1, thickness, *rest), np.float32
        )  # The last is the weight.
        if label:
            self._whole = np.empty((1, *tiling.size), label(self._sums[:-1, 0, :0]).dtype)
        else:
            with writing("a temporary file (see TMPDIR)"), tempfile.TemporaryFile() as file:
                for _ in range(
                    channels * tiling.size[0]
                ):  # A full disk is then an error, no crash.
                    file.write(self._sums[0, 0].data)
                self._whole = np.asarray(
                    np.memmap(file, np.float32, "r+", shape=(channels, *tiling.size))
                )

    def add(self, corner: Corner, scores: np.ndarray) -> None:
        """The channels come first."""
        (rows, *rest), own = self._tiling.shared(corner)
        self._finish_up_to(rows.start)
        slab, weights = (
            self._sums[(slice(None), slice(rows.stop - self._top), *rest)],
            self._tiling.weights[own],
        )
        slab[:-1] += scores[(slice(None), *own)] * weights
        slab[-1] += weights

    def whole(self) -> np.ndarray:
        """Return the blend, with the channels first. Labels are one channel."""
        self._finish_up_to(self._tiling.size[0])
        return self._whole

    def _finish_up_to(self, end: int) -> None:
        if not (count := end - self._top):
            return
        for row in range(count):
            scores = self._sums[:-1, row] / self._sums[-1, row]
            self._whole[:, self._top + row] = self._label(scores) if self._label else scores
        for channel in self._sums:
            channel[:-count], channel[-count:] = channel[count:], 0
        self._top = end
