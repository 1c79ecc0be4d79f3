"""Arithmetic that reads the same on integers, on NumPy's arrays and on a graph's terms.

A graph's division truncates, so nothing negative is divided here.
"""

from typing import Any

import numpy as np

Whole = Any  # An int, an array of int64, or a `graph.terms.Term` of them.


def is_known(*values: Whole) -> bool:
    """Tell whether these are numbers already, and do not wait for a graph to run."""
    return all(isinstance(value, int | np.integer | np.ndarray) for value in values)


def least(a: Whole, b: Whole) -> Whole:
    if is_known(a, b):
        return np.minimum(a, b)
    return b.at_most(a) if is_known(a) else a.at_most(b)


def most(a: Whole, b: Whole) -> Whole:
    if is_known(a, b):
        return np.maximum(a, b)
    return b.at_least(a) if is_known(a) else a.at_least(b)


def clipped(value: Whole, low: Whole, high: Whole) -> Whole:
    return least(most(value, low), high)


def exceeds(a: Whole, b: Whole) -> Whole:
    """Return 1 where `a` is the larger, and else 0."""
    return clipped(a - b, 0, 1)


def either(flag: Whole, if_one: Whole, if_zero: Whole) -> Whole:
    return if_zero + flag * (if_one - if_zero)


def rounded(dividend: Whole, divisor: Whole) -> Whole:
    """Divide as Python's `round` would: a half goes to the even neighbour."""
    down = dividend // divisor
    odd = down - down // 2 * 2
    return down + exceeds(2 * (dividend - down * divisor) + odd, divisor)


def rounded_up(dividend: Whole, divisor: Whole) -> Whole:
    return (dividend + divisor - 1) // divisor


def count_to(size: Whole) -> Whole:
    return np.arange(size, dtype=np.int64) if is_known(size) else size.count()
