"""Compares one sample's decoded boxes with the source's candidates."""

from collections.abc import Callable

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.core.matching import nearest_pairs
from trtsmith.formats.records import Decoding
from trtsmith.tasks.comparing import Finding, Rounding
from trtsmith.tasks.kinds.boxes import rotated
from trtsmith.tasks.kinds.boxes.decoding import BOUNDS, ORIENTED, RANK, SUPPRESSED, overlaps
from trtsmith.tasks.scores import EVIDENCE

_PAIRINGS = 4


def compare(
    found: Arrays,
    expected: Arrays,
    decoding: Decoding,
    rounding: Rounding,
    are_right: Callable[[np.ndarray], np.ndarray | bool],
) -> Finding:
    """Count the boxes that keep the result from being a greedy choice among the source's own.

    Each must be one of its candidates, in order, and free of the better ones. Each box that the
    source keeps must be there, or have a reason to be absent. `are_right` judges what else the
    boxes have, given the evidence of their partners.
    """
    table, count = expected[EVIDENCE], int(np.clip(found["count"], 0, decoding.max_boxes))
    boxes, scores, labels = (found[name][:count] for name in ("boxes", "scores", "labels"))
    likely = np.flatnonzero(rounding.ends(table[:, 4])[1] > decoding.min_score)
    partners, right = _partners(boxes, scores, labels, likely, expected, rounding, are_right)
    right &= (scores > np.float32(decoding.min_score)) & (np.diff(scores, prepend=np.inf) <= 0)
    slack, kept = rounding.share(10, 0.15), np.flatnonzero(table[:, RANK])
    theirs, own = table[kept], table[partners]
    low = rounding.ends(theirs[:, 4])[0]
    present = np.isin(kept, partners[right]) | (low <= decoding.min_score)
    present |= low <= (scores[-1] if count == decoding.max_boxes else -np.inf)
    clash = partners[:, None] == partners
    if decoding.layout in SUPPRESSED and decoding.kind == ORIENTED:
        rivals = table[likely]
        beaten, may_be_beaten = (
            _beaten(a, rivals, decoding, rounding, b) for a, b in ((own, slack), (theirs, -slack))
        )
        right, present = right & ~beaten, present | may_be_beaten
    elif decoding.layout in SUPPRESSED:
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


def _beaten(
    rows: np.ndarray, rivals: np.ndarray, decoding: Decoding, rounding: Rounding, slack: float
) -> np.ndarray:
    """Tell which oriented boxes a rival strikes out: surely, or with a negative slack perhaps."""
    (low, high), (least, most) = rounding.ends(rows[:, 4, None]), rounding.ends(rivals[:, 4])
    covered = rotated.overlaps(rows, rivals) > decoding.iou + slack
    if slack < 0:
        is_other = (rows[:, None, :5] != rivals[:, :5]).any(2)
        return (covered & is_other & (most >= low) & _may_be(rivals, rows[:, 5], rounding)).any(1)
    own, theirs = (~rounding.ties(each[:, 4], each[:, 6]) for each in (rows, rivals))
    same_class = (rows[:, 5, None] == rivals[:, 5]) & own[:, None] & theirs
    return (covered & same_class & (least > high)).any(1)


def reach_of(corners: np.ndarray, bounds: np.ndarray, rounding: Rounding) -> np.ndarray:
    """Return how far rounding may move each edge of these boxes."""
    extent = bounds.max() if np.isfinite(bounds).all() else np.abs(corners).max(initial=0)
    sides = np.tile(np.abs(corners[:, 2:] - corners[:, :2]), 2)
    return sides * rounding.share(5, 0.1) + extent * rounding.share(0.1, 0.002) + 1e-12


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
    are_right: Callable[[np.ndarray], np.ndarray | bool] = lambda _: True,
) -> tuple[np.ndarray, np.ndarray]:
    """Return for each box the nearest of these candidates, and whether it is near enough."""
    if not len(among):
        return np.zeros(len(boxes), int), np.zeros(len(boxes), bool)
    candidates, bounds = expected[EVIDENCE][among], expected[BOUNDS]
    corners = candidates[:, :4]
    reach = reach_of(corners, bounds, rounding)
    low, high = rounding.ends(candidates[:, 4])
    apart = scores[:, None] - candidates[:, 4]
    costs = np.abs(apart) / np.where(apart > 0, high - candidates[:, 4], candidates[:, 4] - low)
    for edge, clipped in enumerate(corners.clip(*bounds).T):
        costs = np.maximum(costs, np.abs(boxes[:, edge, None] - clipped) / reach[:, edge])
    if labels is not None:
        costs[~_may_be(candidates, labels, rounding)] = np.inf
    for _ in range(_PAIRINGS):  # Candidates with like boxes may differ in what else they have.
        paired = nearest_pairs(costs, costs <= 1)
        nearest = np.where(paired < 0, costs.argmin(1), paired)
        right = (paired >= 0) & are_right(candidates[nearest])
        if not len(wrong := np.flatnonzero((paired >= 0) & ~right)):
            break
        costs[wrong, paired[wrong]] = np.inf
    return among[nearest], right
