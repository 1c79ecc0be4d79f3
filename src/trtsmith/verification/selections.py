"""The rows that a detector's suppression keeps. Rounding may add one, drop one, or swap two."""

from collections.abc import Sequence

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.core.matching import nearest_pairs, row_distances
from trtsmith.tasks.comparing import Tally
from trtsmith.verification.limits import with_slack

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
    partners = np.full(wanted, -1)
    if count and wanted:
        costs = row_distances(theirs, ours)
        near = np.abs(np.arange(wanted)[:, None] - np.arange(count)) <= 1 + _MOVE * wanted
        partners = nearest_pairs(costs, near & (costs <= with_slack(tolerance) ** 2))
    paired = int((partners >= 0).sum())
    partners = np.where(partners < 0, np.arange(wanted) + count, partners)
    ordered = {
        name: np.concatenate([own, other])[partners]
        for name, own, other in zip(names, ours, theirs, strict=True)
    }
    return found | ordered, {"": (count + wanted - 2 * paired, count + wanted)}
