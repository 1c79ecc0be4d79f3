"""Walks large arrays a block at a time, so that comparing them takes next to no memory."""

import itertools
from collections.abc import Iterator

import numpy as np

_ELEMENTS = 1 << 17

Block = tuple[slice, ...]


def blocks(shape: tuple[int, ...]) -> Iterator[Block]:
    """Cover the shape. The last axes are kept whole for as long as a block can hold them."""
    steps, room = [], _ELEMENTS
    for size in reversed(shape):
        steps.append(step := max(1, min(size, room)))
        room //= step
    cuts = zip(shape, reversed(steps), strict=True)
    return itertools.product(*([slice(i, i + step) for i in range(0, n, step)] for n, step in cuts))


def sum_along(values: np.ndarray, *kept: int) -> np.ndarray:
    """Sum over every axis but these."""
    return values.sum(tuple(axis for axis in range(values.ndim) if axis not in kept))


def ordinary(block: np.ndarray, fill: float) -> np.ndarray:
    """Return the values in float64, with zeros for NaN, Inf and anything from `fill` up."""
    values = block.astype(np.float64)
    values[~(np.abs(values) < fill)] = 0
    return values
