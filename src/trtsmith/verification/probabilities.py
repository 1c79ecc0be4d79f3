"""Checks for what the error of probabilities hides: a small class, and the logits of sure ones."""

from collections.abc import Iterator, Sequence

import numpy as np

from trtsmith.verification import metrics
from trtsmith.verification.blocks import blocks
from trtsmith.verification.compare import Check

_DECIDED = 0.75
_NEGLIGIBLE = 1e-5  # FP16 keeps two digits of this.

Pair = tuple[np.ndarray, np.ndarray]  # The result and the reference, of one sample.


def probability_checks(
    samples: Sequence[Pair], class_axis: int | None, allowed: float, largest_gap: float
) -> Iterator[Check]:
    """`class_axis` is the one along which a sample sums to 1, if there is one."""
    if largest_gap >= _DECIDED - 0.5:
        lost = np.array([_decisions_lost(*pair, class_axis) for pair in samples])
        words = "{:.1%} of the clear decisions for one class change (at most {:.1%} may)"
        yield Check(lost, allowed / 2, words)
    if class_axis is not None:
        errors = np.array([_logarithms_error(*pair) for pair in samples])
        yield Check(errors, allowed, "its logarithms have an error of {:.2e} (they may have {:g})")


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


def _logarithms_error(found: np.ndarray, expected: np.ndarray) -> float:
    """Measure the relative error of the logits, as far as the probabilities still show them."""
    gaps = sizes = 0.0
    for block in blocks(expected.shape):
        counted = np.maximum(found[block], expected[block]) > _NEGLIGIBLE
        ours, theirs = (
            np.log(each[block][counted].astype(np.float64).clip(0, 1) + _NEGLIGIBLE)
            for each in (found, expected)
        )
        gaps += np.sum((ours - theirs) ** 2)
        sizes += np.sum(np.maximum(theirs**2, 1))
    return float(np.sqrt(gaps / sizes)) if sizes else 0.0
