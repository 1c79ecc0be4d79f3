"""A histogram of magnitudes that grows with the data, and the ranges that can be read from it."""

import numpy as np

from trtsmith.formats.options.precisions import CALIBRATORS

BINS = 4096
PERCENTILE = 99.99
_LEVELS = 128


class Histogram:
    """Zeros are left out: every scale holds them exactly, and after a ReLU they swamp the rest."""

    def __init__(self) -> None:
        self._counts = np.zeros(BINS, np.int64)
        self._limit = self._largest = 0.0

    def add(self, array: np.ndarray) -> None:
        sizes = np.abs(array.ravel())
        sizes = sizes[(sizes > 0) & (sizes < np.inf)]
        if not sizes.size:
            return
        self._largest = max(self._largest, float(sizes.max()))
        self._limit = self._limit or self._largest
        while self._limit < self._largest:
            merged = self._counts.reshape(-1, 2).sum(1)
            self._counts = np.concatenate([merged, np.zeros_like(merged)])
            self._limit *= 2
        bins = np.minimum((sizes / self._limit * BINS).astype(np.intp), BINS - 1)
        self._counts += np.bincount(bins, minlength=BINS)

    def ranges(self) -> dict[str, float]:
        """The largest magnitude to represent, by each method."""
        total = np.cumsum(self._counts)
        percentile = int(np.searchsorted(total, total[-1] * PERCENTILE / 100)) + 1
        ends = BINS, percentile, self._least_information_lost(total)
        return {
            method: min(self._largest, end * self._limit / BINS)
            for method, end in zip(CALIBRATORS, ends, strict=True)
        }

    def _least_information_lost(self, total: np.ndarray) -> int:
        """The cut whose clipped and quantised histogram has the least KL divergence."""
        used = int(np.searchsorted(total, total[-1])) + 1
        cuts = [*range(used, 2 * _LEVELS, -16)] or [used]

        def divergence(cut: int) -> float:
            kept = self._counts[:cut].astype(np.float64)
            clipped = kept.copy()
            clipped[-1] += total[-1] - total[cut - 1]
            occupied = clipped > 0
            level = (np.arange(cut) * _LEVELS // cut)[occupied]
            spread = np.bincount(level, kept[occupied])[level] / np.bincount(level)[level]
            p, q = clipped[occupied] / total[-1], np.maximum(spread, 0.5) / total[-1]
            return float(np.sum(p * np.log(p / q)))

        return min(cuts, key=divergence) if total[-1] else BINS
