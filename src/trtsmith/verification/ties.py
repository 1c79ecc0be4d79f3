"""Choices that rounding may tip either way: labels that tie, and rows that swap places.

A result's choice is replaced by the reference's only where the source's own scores show a tie.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.core.matching import nearest_pairs, row_distances
from trtsmith.errors import TrtsmithError
from trtsmith.verification.cases import Call
from trtsmith.verification.limits import MOST_ERROR, with_slack


@dataclass(frozen=True)
class Choice:
    outputs: tuple[str, ...]  # Those that follow from it.
    scores: tuple[str, ...]  # The tensors that decide it.
    gives_labels: bool  # If not, it ranks rows.
    axis: int


class Ties:
    def __init__(self, choices: Sequence[Choice], scores: Callable[[Call], Arrays]) -> None:
        """`scores` gives the deciding tensors, as the source has them in a call."""
        self.choices, self.scores = choices, functools.lru_cache(16)(scores)
        self.names = [name for choice in choices for name in choice.outputs]
        self._lock = threading.Lock()

    def settled(self, outputs: Arrays, call: Call, tolerance: float) -> Arrays:
        """Return the outputs, with each choice within a tie as the reference made it."""
        try:
            with self._lock:
                known = self.scores(call)
        except TrtsmithError:  # Without the scores, no tie is proven.
            return outputs
        for choice in self.choices:
            scores = [np.asarray(known[name], np.float64) for name in choice.scores]
            names, shape = choice.outputs, scores[0].shape
            if choice.gives_labels:
                outputs = outputs | {
                    n: _labels(choice.axis, scores, outputs[n], call.outputs[n], tolerance)
                    for n in names
                }
            elif choice.axis in (-1, len(shape) - 1):
                ranked = [n for n in names if outputs[n].shape[: len(shape)] == shape]
                outputs = outputs | _rows(ranked, scores[0], outputs, call.outputs, tolerance)
        return outputs


def _margin(scores: np.ndarray, tolerance: float) -> float:
    """Return how far apart two scores may be, and still change places within the tolerance."""
    sizes = np.abs(np.nan_to_num(scores, posinf=0, neginf=0))
    return 2 * tolerance * float(np.quantile(sizes, 0.9))


def _labels(
    axis: int, scores: list[np.ndarray], found: np.ndarray, expected: np.ndarray, limit: float
) -> np.ndarray:
    if len(scores) == 2:
        distance = np.abs(scores[0] - scores[1])
        tied = distance < limit * np.sqrt(np.mean(distance**2))
    else:
        shape = np.take(scores[0], [0], axis).shape
        if found.size != np.prod(shape):
            return found
        picks = (a.reshape(shape).astype(np.int64) for a in (found, expected))
        own, theirs = (
            np.take_along_axis(scores[0], pick.clip(0, scores[0].shape[axis] - 1), axis)
            for pick in picks
        )
        spread = np.abs(theirs - np.median(scores[0], axis, keepdims=True))
        tied = np.abs(own - theirs) < 2 * limit * np.maximum(spread, np.median(spread))
        tied &= ((found >= 0) & (found < scores[0].shape[axis])).reshape(shape)
    return (
        np.where(tied.reshape(found.shape), expected, found) if tied.size == found.size else found
    )


def _rows(
    names: list[str], scores: np.ndarray, found: Arrays, expected: Arrays, tolerance: float
) -> Arrays:
    """Put each list's rows in the reference's order."""
    ordered = {name: np.array(found[name]) for name in names}
    for place in np.ndindex(scores.shape[:-1]) if names and scores.size else ():
        ours, theirs = ([side[name][place] for name in names] for side in (found, expected))
        partners = _partners(ours, theirs, scores[place], tolerance)
        for name, own, other in zip(names, ours, theirs, strict=True):
            ordered[name][place] = np.concatenate([own, other])[partners]
    return ordered


def _partners(
    ours: list[np.ndarray], theirs: list[np.ndarray], scores: np.ndarray, tolerance: float
) -> np.ndarray:
    """Return, for each of their rows, the index of ours; or past the end, its own if excused.

    Rows may trade places only if their scores tie. A few at the very end may have dropped out.
    """
    count, margin = len(scores), _margin(scores, tolerance)
    costs = row_distances(theirs, ours)
    may_trade = (np.abs(scores[:, None] - scores) < margin) | np.eye(count, dtype=bool)
    partners = nearest_pairs(costs, may_trade & (costs <= with_slack(tolerance) ** 2 + 1e-12))
    lonely = np.flatnonzero(partners < 0)
    partners[lonely] = np.setdiff1d(np.arange(count), partners)
    last = lonely[np.abs(scores[lonely] - scores[-1]) < margin]
    if len(last) <= max(1, count * min(MOST_ERROR, with_slack(2 * tolerance))) < count:
        partners[last] = count + last
    return partners
