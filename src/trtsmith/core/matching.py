"""Pairs the rows of two lists that hold about the same things in about the same order."""

from collections.abc import Sequence

import numpy as np


def row_distances(rows: Sequence[np.ndarray], others: Sequence[np.ndarray]) -> np.ndarray:
    """Return the squared distance of each row from each other, relative to the sizes in `rows`.

    A row is one entry of each array. Rows whose integers differ are infinitely far apart.
    """
    distances = np.zeros((len(rows[0]), len(others[0])))
    for own, other in zip(rows, others, strict=True):
        a, b = (np.nan_to_num(x.reshape(len(x), -1).astype(np.float64)) for x in (own, other))
        if own.dtype.kind in "biu":
            ids = np.unique(np.vstack([a, b]), axis=0, return_inverse=True)[1].ravel()
            distances[ids[: len(a), None] != ids[len(a) :]] = np.inf
        else:
            sizes = np.sqrt(np.mean(a**2, 0)) + 1e-30
            a, b = a / sizes, b / sizes
            distances += ((a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * a @ b.T) / max(a.shape[1], 1)
    return distances


def nearest_pairs(costs: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """Return each row's column, or -1. The cheapest pairs come first, and a column serves once."""
    partners, taken = np.full(len(costs), -1), set[int]()
    pairs = np.argwhere(allowed)
    for row, column in pairs[np.argsort(costs[allowed], kind="stable")].tolist():
        if partners[row] < 0 and column not in taken:
            partners[row] = column
            taken.add(column)
    return partners
