"""Holds one decoded sample to the source's scores.

Rounding may tip a choice: which of two boxes survives, or which of two classes wins. Such a
difference is excused only where the source's own scores show the tie.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.formats.records import Decoding
from trtsmith.tasks.steps.decoding.boxes import BOUNDS, SUPPRESSED, overlaps
from trtsmith.tasks.steps.decoding.mask import RUNNER_UP
from trtsmith.tasks.steps.decoding.scores import EVIDENCE
from trtsmith.verification import metrics


class Finding(NamedTuple):
    tally: metrics.Tally
    pairs: dict[str, tuple[np.ndarray, np.ndarray]]  # By output, the values that belong together.


def _log_odds(chances: np.ndarray) -> np.ndarray:
    chances = chances.astype(np.float64).clip(1e-30, 1 - 1e-7)
    return np.log(chances / (1 - chances))


def spread(evidence: Sequence[np.ndarray], decoding: Decoding) -> float:
    """Return the deviation of the source's log-odds, which is what its errors are a share of."""
    if decoding.kind == "mask":
        return 0.0
    chances = (each[:, 4] if decoding.kind == "boxes" else each for each in evidence)
    return float(_log_odds(np.concatenate(list(chances), axis=None).clip(1e-7)).std())


@dataclass(frozen=True)
class Rounding:
    """How far scores and boxes may move within a tolerance."""

    tolerance: float
    spread: float

    def ends(self, chances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the least and the most that each probability may become."""
        odds = _log_odds(chances)
        reach = np.minimum(self.tolerance * (10 * self.spread + 0.3 * np.abs(odds)), 0.7)
        digits = self.tolerance * (0.1 * np.abs(chances.clip(0)) + 1e-5) + 1e-7
        low, high = (1 / (1 + np.exp(end - odds)) for end in (reach, -reach))
        return np.minimum(low, chances) - digits, np.maximum(high, chances) + digits

    def admits(self, found: np.ndarray, chances: np.ndarray) -> np.ndarray:
        low, high = self.ends(chances)
        return (low <= found) & (found <= high)

    def ties(self, better: np.ndarray, worse: np.ndarray) -> np.ndarray:
        return self.ends(worse)[1] >= self.ends(better)[0]

    def share(self, times: float, most: float) -> float:
        return min(times * self.tolerance, most) + 1e-6


def _classes(found: Arrays, expected: Arrays, _: Decoding, rounding: Rounding) -> Finding:
    chances, labels = expected[EVIDENCE], found["labels"]
    known = labels.clip(0, chances.shape[-1] - 1)
    theirs = np.take_along_axis(chances, known, -1)
    right = (known == labels) & rounding.ties(expected["scores"], theirs)
    right &= rounding.admits(found["scores"], theirs)
    distinct = (np.diff(np.sort(labels)) != 0).all(-1)
    # The best class and its score decide. Of the others, most must be right.
    rows = right[..., 0] & distinct & (right.mean(-1) > 0.5)
    return Finding({"": (int((~rows).sum()), rows.size)}, {"scores": (found["scores"], theirs)})


def _mask(found: Arrays, expected: Arrays, _: Decoding, rounding: Rounding) -> Finding:
    tied = (found["mask"] == expected[RUNNER_UP]) & (expected[EVIDENCE] < rounding.share(3, 0.1))
    settled = np.where(tied, expected["mask"], found["mask"])
    tally = metrics.overlap(settled, expected["mask"], background=None)
    return Finding(tally, {"mask": (settled == expected["mask"], np.ones_like(tied))})


def _text(found: Arrays, expected: Arrays, _: Decoding, rounding: Rounding) -> Finding:
    (ours, scores), (theirs, chances) = (
        [side[name][: max(side["count"], 0)] for name in ("labels", "scores")]
        for side in (found, expected)
    )
    total, ties = max(len(ours), len(theirs)), int(rounding.ties(*expected[EVIDENCE].T).sum())
    if not np.array_equal(ours, theirs):
        return Finding(
            {"": (max(metrics.edits(ours.tolist(), theirs.tolist()) - ties, 0), total)}, {}
        )
    misses = max(int((~rounding.admits(scores, chances)).sum()) - ties, 0)
    return Finding({"": (misses, total)}, {} if ties else {"scores": (scores, chances)})


def _boxes(found: Arrays, expected: Arrays, decoding: Decoding, rounding: Rounding) -> Finding:
    """Count the boxes that keep the result from being a greedy choice among the source's own.

    Each must be one of its candidates, in order, and free of the better ones. Each box that the
    source keeps must be there, or have a reason to be absent.
    """
    table, count = expected[EVIDENCE], int(np.clip(found["count"], 0, decoding.max_boxes))
    boxes, scores, labels = (found[name][:count] for name in ("boxes", "scores", "labels"))
    likely = np.flatnonzero(rounding.ends(table[:, 4])[1] > decoding.min_score)
    partners, right = _partners(boxes, scores, labels, likely, expected, rounding)
    right &= (scores > np.float32(decoding.min_score)) & (np.diff(scores, prepend=np.inf) <= 0)
    slack, kept = rounding.share(10, 0.15), np.flatnonzero(table[:, 8])
    theirs, own = table[kept], table[partners]
    low = rounding.ends(theirs[:, 4])[0]
    present = np.isin(kept, partners[right]) | (low <= decoding.min_score)
    present |= low <= (scores[-1] if count == decoding.max_boxes else -np.inf)
    clash = partners[:, None] == partners
    if decoding.layout in SUPPRESSED:
        clash |= (overlaps(own[:, :4], own[:, :4]) > decoding.iou + slack) & (
            labels[:, None] == labels
        )
        near = overlaps(theirs[:, :4], own[:, :4]) > decoding.iou - slack
        present |= (
            near & _may_be(theirs, labels, rounding).T & (scores >= low[:, None]) & right
        ).any(1)
    right &= ~np.triu(clash, 1).any(0)
    best = found["best"][None]
    first = np.flatnonzero(rounding.ties(table[:, 4].max(keepdims=True), table[:, 4]))
    partner, is_best = _partners(best[:, :4], best[:, 4], None, first, expected, rounding)
    padded = count == found["count"] and not found["scores"][count:].any()
    misses = (~right).sum() + (~present).sum() + (not is_best[0]) + (not padded)
    bounds = expected[BOUNDS]
    pairs = {
        "boxes": (boxes[right], own[right, :4].clip(*bounds)),
        "scores": (scores[right], own[right, 4]),
        "best": (best[:, 4], table[partner, 4]),
    }
    return Finding({"": (int(misses), count + len(kept) + 1)}, pairs)


def _may_be(candidates: np.ndarray, labels: np.ndarray, rounding: Rounding) -> np.ndarray:
    """Tell for each label and candidate whether that is its best class, or ties with it."""
    tied = rounding.ties(candidates[:, 4], candidates[:, 6])
    return (labels[:, None] == candidates[:, 5]) | ((labels[:, None] == candidates[:, 7]) & tied)


def _partners(
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray | None,
    among: np.ndarray,
    expected: Arrays,
    rounding: Rounding,
) -> tuple[np.ndarray, np.ndarray]:
    """Return for each box the nearest of these candidates, and whether it is near enough."""
    if not len(among):
        return np.zeros(len(boxes), int), np.zeros(len(boxes), bool)
    candidates, bounds = expected[EVIDENCE][among], expected[BOUNDS]
    corners = candidates[:, :4]
    extent = bounds.max() if np.isfinite(bounds).all() else np.abs(corners).max()
    sides = np.tile(np.abs(corners[:, 2:] - corners[:, :2]), 2)
    reach = sides * rounding.share(5, 0.1) + extent * rounding.share(0.1, 0.002) + 1e-12
    low, high = rounding.ends(candidates[:, 4])
    apart = scores[:, None] - candidates[:, 4]
    costs = np.abs(apart) / np.where(apart > 0, high - candidates[:, 4], candidates[:, 4] - low)
    for edge, clipped in enumerate(corners.clip(*bounds).T):
        costs = np.maximum(costs, np.abs(boxes[:, edge, None] - clipped) / reach[:, edge])
    if labels is not None:
        costs[~_may_be(candidates, labels, rounding)] = np.inf
    nearest = np.zeros(len(boxes), int)
    for row, own in enumerate(costs):  # Of equal candidates, each serves once.
        nearest[row] = own.argmin()
        costs[row + 1 :, nearest[row]] = np.inf
    return among[nearest], costs[np.arange(len(boxes)), nearest] <= 1


CHECKS: dict[str, Callable[..., Finding]] = {
    "boxes": _boxes,
    "classes": _classes,
    "mask": _mask,
    "text": _text,
}
