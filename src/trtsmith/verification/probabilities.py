"""Checks for what the error of probabilities hides: a small class, and the logits of sure ones."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trtsmith.verification import metrics
from trtsmith.verification.blocks import blocks
from trtsmith.verification.compare import Check

_DECIDED = 0.75
_NEGLIGIBLE = 1e-5  # FP16 keeps two digits of this.
_KEPT_OF_A_BLOCK = 2039  # Enough for a median.


class Movement(NamedTuple):
    """How one sample's probabilities differ from the reference's."""

    decisions_lost: float = 0.0
    logarithms_error: float = 0.0
    drift: float = math.nan  # How far the median logit moves. NaN if the sample shows none.
    sure_part: float = 1.0  # The share of its error that lies where the reference is in no doubt.


def movement(
    found: np.ndarray, expected: np.ndarray, class_axis: int | None, largest_gap: float
) -> Movement:
    """Measure one sample. `class_axis` is the one along which it sums to 1, if there is one."""
    may_tip = largest_gap >= _DECIDED - 0.5
    lost = _decisions_lost(found, expected, class_axis) if may_tip else 0.0
    if class_axis is None:
        return Movement(lost)
    return Movement(lost, *_logits_moved(found, expected, class_axis))


def probability_checks(
    moved: Sequence[Movement], errors: np.ndarray, usual: float, allowed: float
) -> list[Check]:
    """A sample is `allowed` more than the `usual` error only where the reference is in doubt."""
    lost, logarithms, _, sure_parts = np.array(moved).reshape(-1, len(Movement._fields)).T
    changed = "{:.1%} of the clear decisions for one class change (at most {:.1%} may)"
    sure = "where the source is sure, its error is {:.2e} (it may be {:g})"
    return [
        Check(lost, usual / 2, changed),
        Check(logarithms, allowed, "its logarithms have an error of {:.2e} (they may have {:g})"),
        Check(errors * sure_parts, usual, sure),
    ]


def _decisions_lost(found: np.ndarray, expected: np.ndarray, axis: int | None) -> float:
    """Measure how the classes differ, in the places where the reference is in no doubt.

    One place is no share of anything, so it is left to the error: a letter may be its class's only.
    """
    if axis is None:
        clear = np.abs(expected - 0.5) >= _DECIDED - 0.5
        tally = metrics.overlap((found > 0.5)[clear], (expected > 0.5)[clear])
    else:
        clear = expected.max(axis) >= _DECIDED
        ours, theirs = (np.asarray(each.argmax(axis))[clear] for each in (found, expected))
        tally = metrics.overlap(ours, theirs, background=None)
    return 1 - metrics.agreement({key: (max(0, n - 1), total) for key, (n, total) in tally.items()})


def _sure_places(found: np.ndarray, expected: np.ndarray, axis: int) -> np.ndarray:
    """Mark where the reference is in no doubt, but for one edge at which the result wavers.

    Where a letter or a region ends is never sure, however clear the class of its last place is.
    """
    sure = expected.max(axis, keepdims=True, initial=0) >= _DECIDED
    clarity = np.where(sure, found.max(axis, keepdims=True, initial=0), 1)
    if clarity.min(initial=1) < _DECIDED:
        place = np.unravel_index(clarity.argmin(), clarity.shape)
        classes = expected.argmax(axis, keepdims=True)
        alike = classes[tuple(slice(max(at - 1, 0), at + 2) for at in place)] == classes[place]
        sure[place] = not 1 < alike.sum() < alike.size
    return sure


def _logits_moved(found: np.ndarray, expected: np.ndarray, axis: int) -> tuple[float, float, float]:
    """Measure the logits, as far as the probabilities still show them.

    Return their relative error, their drift, and the part of the error that is at sure places.
    """
    gaps = sizes = whole = at_sure = 0.0
    moves = [np.zeros(0)]
    sure = np.broadcast_to(_sure_places(found, expected, axis), expected.shape)
    for block in blocks(expected.shape):
        counted = np.maximum(found[block], expected[block]) > _NEGLIGIBLE
        ours, theirs = (each[block][counted].astype(np.float64) for each in (found, expected))
        squares, runners_up = (ours - theirs) ** 2, theirs < 0.5  # A winner's hardly moves.
        whole, at_sure = whole + squares.sum(), at_sure + squares[sure[block][counted]].sum()
        ours, theirs = (np.log(each.clip(0, 1) + _NEGLIGIBLE) for each in (ours, theirs))
        gaps += np.sum((ours - theirs) ** 2)
        sizes += np.sum(np.maximum(theirs**2, 1))
        moved = (ours - theirs)[runners_up]
        moves.append(np.abs(moved[:: 1 + moved.size // _KEPT_OF_A_BLOCK]))
    some = np.concatenate(moves)
    return (
        math.sqrt(gaps / sizes) if sizes else 0.0,
        float(np.median(some)) if some.size else math.nan,
        math.sqrt(at_sure / whole) if 0 < whole < math.inf else 1.0,
    )
