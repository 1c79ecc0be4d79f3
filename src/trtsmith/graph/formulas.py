"""Numbers that follow from the sizes of input axes, and the search for sizes that make one true.

Every step of a formula is monotone in each argument while the others are held. So over a box of
sizes, its values lie between those at the corners of its arguments' bounds.
"""

import itertools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

_serials = itertools.count()
_made: "weakref.WeakValueDictionary[tuple, Formula]" = weakref.WeakValueDictionary()
_FEWEST_BOXES, _MOST_BOXES = 256, 1 << 17


@dataclass(frozen=True, eq=False)
class Formula:
    """A function of other terms or, with no function, an axis. Equal formulas are one object."""

    function: Callable[..., Any] | None = None
    arguments: tuple["Term", ...] = field(default=(), repr=False)
    serial: int = field(default_factory=_serials.__next__)  # Above those of its arguments.


Term = Formula | float  # Truth is 1, and falsehood 0.


def apply(function: Callable[..., Any], *arguments: Term) -> Term:
    if not any(isinstance(argument, Formula) for argument in arguments):
        with np.errstate(all="ignore"):
            return float(function(*map(np.float64, arguments)))  # type: ignore[arg-type]
    return _made.setdefault((function, *arguments), Formula(function, arguments))


def add(a: Term, b: Term) -> Term:
    return a if b == 0 else b if a == 0 else apply(np.add, a, b)


def subtract(a: Term, b: Term) -> Term:
    return a if b == 0 else 0.0 if a is b else apply(np.subtract, a, b)


def multiply(a: Term, b: Term) -> Term:
    return a if b == 1 else b if a == 1 else 0.0 if 0 in (a, b) else apply(np.multiply, a, b)


def divide(a: Term, b: Term) -> Term:
    return a if b == 1 else apply(np.divide, a, b)


def divide_down(a: Term, b: Term) -> Term:
    return a if b == 1 else apply(np.floor, divide(a, b))


def divide_up(a: Term, b: Term) -> Term:
    return a if b == 1 else apply(np.ceil, divide(a, b))


def smaller(a: Term, b: Term) -> Term:
    return a if a is b else apply(np.minimum, a, b)


def larger(a: Term, b: Term) -> Term:
    return a if a is b or (b == 0 and _is_never_negative(a)) else apply(np.maximum, a, b)


def factors(term: Term) -> tuple[float, list[Formula]]:
    """Split a product into its number and its other factors."""
    if not isinstance(term, Formula):
        return term, []
    if term.function is not np.multiply:
        return 1.0, [term]
    (a, left), (b, right) = map(factors, term.arguments)
    return a * b, left + right


def _is_never_negative(term: Term) -> bool:
    number, others = factors(term)
    return number >= 0 and all(each.function is None for each in others)


def less(a: Term, b: Term) -> Term:
    if _is_never_negative(a) and not isinstance(b, Formula) and b <= 0:
        return 0.0
    if _is_never_negative(b) and not isinstance(a, Formula) and a < 0:
        return 1.0
    return apply(np.heaviside, subtract(b, a), 0.0)


def negation(a: Term) -> Term:
    return subtract(1.0, a)


def unequal(a: Term, b: Term) -> Term:
    return larger(less(a, b), less(b, a))


def choice(condition: Term, a: Term, b: Term) -> Term:
    return a if a == b else add(multiply(condition, a), multiply(negation(condition), b))


class Finding(NamedTuple):
    sizes: dict[Formula, int] | None  # Small sizes, of the axes it reads, at which it is true.
    impossible: bool  # Proven false at all sizes. With no sizes either, the search gave up.


def search(condition: Term, ranges: Mapping[Formula, range], effort: int) -> Finding:
    """Find sizes at which a condition holds, by halving each box of sizes where it might.

    `effort` bounds the steps of the formula, times the boxes, in one round of halving.
    """
    if not isinstance(condition, Formula):
        return Finding({} if condition == 1 else None, condition == 0)
    steps = _steps(condition)
    axes = [step for step in steps if step.function is None]
    start, stride = np.array([(ranges[axis].start, ranges[axis].step) for axis in axes]).T
    high = np.array([[len(ranges[axis]) - 1 for axis in axes]])  # One row a box, by position.
    low, most = np.zeros_like(high), min(max(effort // len(steps), _FEWEST_BOXES), _MOST_BOXES)
    best, least, complete = None, np.inf, True
    while len(low):
        first, last = start + stride * low, start + stride * high
        costs = (first + 1.0).prod(1)
        never, always = _verdicts(steps, axes, first, last)
        holds = _verdicts(steps, axes, first, first)[1] & (costs < least)
        if holds.any():
            row = np.where(holds, costs, np.inf).argmin()
            best, least = dict(zip(axes, first[row].tolist(), strict=True)), costs[row]
        undecided, single = ~never & ~always, (low == high).all(1)
        rows = np.flatnonzero(undecided & ~single & (costs < least))
        complete = complete and len(rows) <= most and not (undecided & single).any()
        rows = rows[np.argsort(costs[rows])[:most]]
        low, high = _halves(low[rows], high[rows])
    return Finding(best, complete and best is None)


def _halves(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    widest = np.arange(low.shape[1]) == (high - low).argmax(1)[:, None]
    middle = (low + high) // 2
    return (
        np.concatenate([low, np.where(widest, middle + 1, low)]),
        np.concatenate([np.where(widest, middle, high), high]),
    )


def _steps(formula: Formula) -> list[Formula]:
    found, pending = {formula}, [formula]
    while pending:
        fresh = {term for term in pending.pop().arguments if isinstance(term, Formula)} - found
        found |= fresh
        pending += fresh
    return sorted(found, key=lambda step: step.serial)


def _verdicts(
    steps: list[Formula], axes: list[Formula], first: np.ndarray, last: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Tell for each box whether the last step is false all over it, and whether it is true."""
    bounds: dict[Term, tuple[Any, Any]] = {
        axis: (first[:, i].astype(float), last[:, i].astype(float)) for i, axis in enumerate(axes)
    }
    with np.errstate(all="ignore"):
        for step in steps:
            if step.function is not None:
                ends = [bounds.get(term, (term,)) for term in step.arguments]
                corners = [step.function(*corner) for corner in itertools.product(*ends)]
                low, high = np.minimum.reduce(corners), np.maximum.reduce(corners)
                if step.function is np.divide:  # NaN stands for any value, and spreads.
                    pole = (ends[1][0] <= 0) & (ends[1][-1] >= 0)  # type: ignore[operator]
                    low, high = np.where(pole, np.nan, low), np.where(pole, np.nan, high)
                bounds[step] = low, high
    low, high = bounds[steps[-1]]
    return high < 1, low > 0
