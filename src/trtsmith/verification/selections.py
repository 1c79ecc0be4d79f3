"""The rows that a detector's suppression keeps. Rounding may add one, drop one, or swap two."""

from collections.abc import Sequence

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.verification.metrics import Tally

METRIC, LEAST = "rows", 0.95
_MOST_ROWS = 4096
_MOVE = 0.1  # The share of a list by which a row may move, besides to a neighbour's place.


def matched(
    names: Sequence[str], found: Arrays, expected: Arrays, tolerance: float
) -> tuple[Arrays, Tally] | None:
    """Put the rows in the reference's order, and count those of either side that the other lacks.

    The reference's own row stands in for one that is missing. None if the outputs are malformed.
    """
    ours, theirs = ([np.asarray(side.get(name)) for name in names] for side in (found, expected))
    if any(
        a.shape[1:] != b.shape[1:] or a.ndim != b.ndim for a, b in zip(ours, theirs, strict=True)
    ):
        return None
    count, wanted = len(ours[0]), len(theirs[0])
    if any(len(each) != count for each in ours) or max(count, wanted) > _MOST_ROWS:
        return None
    partners, taken = np.arange(wanted) + count, np.zeros(count, bool)
    if count and wanted:
        costs, moves = _costs(ours, theirs), np.abs(np.arange(wanted)[:, None] - np.arange(count))
        pairs = np.argwhere((costs <= (5 * tolerance) ** 2) & (moves <= 1 + _MOVE * wanted))
        for row, partner in pairs[np.argsort(costs[tuple(pairs.T)], kind="stable")].tolist():
            if partners[row] >= count and not taken[partner]:
                partners[row], taken[partner] = partner, True
    ordered = {
        name: np.concatenate([own, other])[partners]
        for name, own, other in zip(names, ours, theirs, strict=True)
    }
    return found | ordered, {"": (count + wanted - 2 * int(taken.sum()), count + wanted)}


def _costs(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> np.ndarray:
    """Return the squared relative distance of each of their rows from each of ours."""
    costs = np.zeros((len(theirs[0]), len(ours[0])))
    for own, other in zip(ours, theirs, strict=True):
        a, b = (each.reshape(len(each), -1).astype(np.float64) for each in (other, own))
        if other.dtype.kind in "biu":
            ids = np.unique(np.vstack([a, b]), axis=0, return_inverse=True)[1].ravel()
            costs[ids[: len(a), None] != ids[len(a) :]] = np.inf
        else:
            a, b = (each / (np.sqrt(np.mean(a**2, 0)) + 1e-30) for each in (a, b))
            costs += ((a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * a @ b.T) / max(a.shape[1], 1)
    return costs
