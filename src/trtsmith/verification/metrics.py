"""Agreement in a task's own terms. Each metric tallies one sample, which keeps its batch axis."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from trtsmith.errors import InputError
from trtsmith.tasks.comparing import Tally, edits, overlap
from trtsmith.tasks.kinds.text import are_read

_TIE = 0.005


def pooled(tallies: Iterable[Tally]) -> Tally:
    total: Tally = {}
    for key, (misses, count) in itertools.chain.from_iterable(t.items() for t in tallies):
        before = total.get(key, (0, 0))
        total[key] = before[0] + misses, before[1] + count
    return total


def agreement(tally: Tally, at_least: Tally | None = None, spare: float = 0) -> float:
    """Return the share that agrees, in the class that does worst.

    `at_least` holds the counts of all samples, where `tally` covers only some. `spare` is added to
    every count, so that a class of a few values decides nothing.
    """
    shares = (
        misses / (max(count, (at_least or {}).get(key, (0, 0))[1]) + spare)
        for key, (misses, count) in tally.items()
        if misses
    )
    return max(0.0, 1 - max(shares, default=0.0))


def top1(output: np.ndarray, reference: np.ndarray) -> Tally:
    """Count the rows whose best class differs. Classes lie along the last long axis.

    A class that ties with the best one in the reference, to within rounding, is as good.
    """
    if reference.dtype.kind in "biu":
        return {"": (int((output != reference).sum()), reference.size)}
    axis = max((axis for axis, size in enumerate(reference.shape) if size > 1), default=0)
    rows = reference.reshape(-1, reference.shape[axis])
    best, chosen = rows.max(1), rows[range(len(rows)), output.reshape(rows.shape).argmax(1)]
    other = chosen < best  # The median of a vocabulary is slow, so only these get one.
    usual = best[other] - np.median(rows[other], 1)
    return {"": (int(((best - chosen)[other] > _TIE * usual).sum()), len(rows))}


def dice(output: np.ndarray, reference: np.ndarray, threshold: float | None = None) -> Tally:
    """Tally the overlap of each foreground class.

    Scores of shape (1, classes, ...) take their best class. A single channel is cut at the
    `threshold`; without one it holds labels.
    """
    if reference.dtype.kind not in "biu" and reference.ndim > 3 and 1 not in _channels(reference):
        axis = -1 if _channels(reference)[1] < _channels(reference)[0] <= reference.shape[2] else 1
        return overlap(output.argmax(axis), reference.argmax(axis))
    if threshold is None:
        return overlap(output if output.dtype.kind in "biu" else output.round(), reference)
    return overlap(output > threshold, reference > threshold)


def _channels(array: np.ndarray) -> tuple[int, int]:
    return array.shape[1], array.shape[-1]


def mask_threshold(references: Iterable[np.ndarray]) -> float | None:
    """Tell what one channel holds: labels, probabilities (cut at 0.5) or logits (cut at 0)."""
    listed = [each for each in references if each.size and each.dtype.kind not in "biu"]
    if all((each == each.round()).all() for each in listed):
        return None
    return 0.5 if all(each.min() >= 0 and each.max() <= 1 for each in listed) else 0.0


def text(output: np.ndarray, reference: np.ndarray, blank: int) -> Tally:
    """Count the edits between two greedy CTC readings of scores shaped (1, steps, classes)."""

    def read(steps: np.ndarray) -> list[int]:
        labels = steps if steps.dtype.kind in "biu" else steps.argmax(-1)
        return labels.ravel()[are_read(labels.ravel(), blank)].tolist()

    found, expected = read(output), read(reference)
    return {
        "": (0 if found == expected else edits(found, expected), max(len(found), len(expected)))
    }


def blank_class(references: Iterable[np.ndarray]) -> int:
    """Find CTC's blank. Models put it first or last, and it wins most steps."""
    first = last = classes = 0
    for each in references:
        if each.dtype.kind not in "biu" and each.size:
            labels, classes = each.argmax(-1), each.shape[-1]
            first, last = first + (labels == 0).sum(), last + (labels == classes - 1).sum()
    return classes - 1 if last > first else 0


def of_function(function: Callable[[Any, Any], float], output: Any, reference: Any) -> Tally:
    score = float(function(output.copy(), reference.copy()))
    if not 0 <= score <= 1 + 1e-6:
        raise InputError(
            f"The metric {getattr(function, '__name__', function)} returned {score}. Make it score "
            "one sample from 0 to 1, where 1 means that it agrees with the reference."
        )
    return {"": (max(0.0, 1 - score), 1)}
