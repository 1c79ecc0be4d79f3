"""Picks a detector's boxes from its candidates: the reference, in NumPy."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.formats.records import Decoding
from trtsmith.tasks import scores as scoring
from trtsmith.tasks.kinds.boxes import rotated
from trtsmith.tasks.steps.placement import Placement

if TYPE_CHECKING:
    pass

SUPPRESSED = ("yolov5", "yolov8", "yolox")  # The layouts that find each object many times.
RELATIVE = ("detr", "rt-detr", "rf-detr")  # Those whose coordinates are shares of the input's size.
WITH_OBJECTNESS = ("yolov5", "yolox")
ORIENTED = "oriented-boxes"  # Their angle is the last column. They are never clipped.
RANK = 8  # The evidence's column of a box's place in the answer, from 1, or 0 if it is not kept.
BOUNDS = f"{scoring.EVIDENCE} of the bounds"


def overlaps(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the intersection over the union, of each box with each other."""
    a, b = boxes[:, None], others[None]
    sides = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0)
    shared, areas = sides.prod(-1), [(x[..., 2:] - x[..., :2]).prod(-1) for x in (a, b)]
    with np.errstate(all="ignore"):
        return shared / (areas[0] + areas[1] - shared)


def boxes_in_picture(boxes: np.ndarray, placement: Placement) -> np.ndarray:
    """Bring corners (x1, y1, x2, y2) from the canvas's pixels to the picture's."""
    spans = placement[::-1] * 2
    starts = np.array([span.start for span in spans], np.float32)
    return (boxes - starts) * np.array([span.own / span.scaled for span in spans], np.float32)


def has_label_column(decoding: Decoding) -> bool:
    return decoding.layout == "end-to-end" or (
        decoding.layout == "rt-detr" and not decoding.classes
    )


def reference(own: Sequence[np.ndarray], decoding: Decoding, placement: Placement | None) -> Arrays:
    """Suppress greedily. The evidence has a row for each candidate.

    Its columns are the corners before clipping, the best score and class, the next, and the rank.
    The model's `extras` follow.
    """
    corners, ranking = _candidates(own, decoding, placement)
    columns = np.moveaxis(own[0], decoding.class_axis, 2)
    extras = columns[..., columns.shape[2] - extra_columns(decoding) :]
    table = np.dstack([corners, *ranking, np.zeros_like(ranking[0]), extras]).astype(np.float32)
    is_clipped = placement and decoding.kind != ORIENTED
    bounds = np.array(
        [[0] * 4, placement.size[::-1] * 2]
        if placement and is_clipped
        else [[-np.inf] * 4, [np.inf] * 4],
        np.float32,
    )
    rows = np.zeros((len(table), decoding.max_boxes, 6), np.float32)
    count = np.zeros(len(table), np.int32)
    for index, candidates in enumerate(table):
        kept = _greedily_kept(candidates, decoding)
        candidates[kept, RANK], count[index] = np.arange(len(kept)) + 1, len(kept)
        rows[index, : len(kept)] = candidates[kept, :6]
    best = table[np.arange(len(table)), table[..., 4].argmax(1), :5]
    for chosen in (rows[..., :4], best[:, :4]):
        if placement:
            chosen[...] = boxes_in_picture(chosen, placement).clip(*bounds)
    rows[np.arange(decoding.max_boxes) >= count[:, None]] = 0
    if placement:
        table[..., :4] = boxes_in_picture(table[..., :4], placement)
    return {
        "boxes": rows[..., :4],
        "scores": rows[..., 4],
        "labels": rows[..., 5].astype(np.int32),
        "count": count,
        "best": best,
        scoring.EVIDENCE: table,
        BOUNDS: np.tile(bounds, (len(table), 1, 1)),
    }


def _candidates(
    own: Sequence[np.ndarray], decoding: Decoding, placement: Placement | None
) -> tuple[np.ndarray, Sequence[np.ndarray]]:
    corners, ranking = read_rows(own, decoding)
    if decoding.strides and placement:
        cells, strides = grids_of(placement, decoding)
        corners = np.dstack([corners[..., :2] + cells, np.exp(corners[..., 2:])]) * strides[:, None]
    if is_centred(decoding):
        corners = as_corners(corners)
    if decoding.layout in RELATIVE and placement:
        corners = corners * np.array(placement.canvas[::-1] * 2, np.float32)
    return corners, ranking


def is_centred(decoding: Decoding) -> bool:
    return decoding.layout != "end-to-end" or decoding.kind == ORIENTED


def grids_of(placement: Placement, decoding: Decoding) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's cell as x and y, and its stride."""
    height, width = placement.canvas
    grids = [np.mgrid[: height // n, : width // n][::-1].reshape(2, -1).T for n in decoding.strides]
    strides = np.repeat(decoding.strides, list(map(len, grids)))
    return np.concatenate(grids).astype(np.float32), strides.astype(np.float32)


def extra_columns(decoding: Decoding) -> int:
    return math.prod(decoding.extras) if decoding.extras else 0


def kept_rows(table: np.ndarray, most: int) -> np.ndarray:
    """Return the evidence of the kept boxes, in the answer's order and with its padding."""
    rows = np.zeros((len(table), most, table.shape[2]), np.float32)
    frames, places = np.nonzero(table[..., RANK])
    rows[frames, table[frames, places, RANK].astype(int) - 1] = table[frames, places]
    return rows


def as_corners(centred: np.ndarray) -> np.ndarray:
    return np.dstack([centred[..., :2] + half * centred[..., 2:] for half in (-0.5, 0.5)])


def read_rows(
    own: Sequence[np.ndarray], decoding: Decoding
) -> tuple[np.ndarray, Sequence[np.ndarray]]:
    """Return each row's four coordinates; and its best score and class, and the next."""
    rows = np.moveaxis(own[0], decoding.class_axis, 2).astype(np.float32)
    scores = np.atleast_3d(own[1]) if len(own) > 1 else rows[..., 4:]
    if has_label_column(decoding) or len(own) > 2:
        label = own[2] if len(own) > 2 else scores[..., 1].round()
        best = scoring.probabilities(scores[..., 0], decoding.activation)
        return rows[..., :4], (best, label, np.zeros_like(label), label)
    scores = scoring.probabilities(scores, decoding.activation)
    if decoding.layout in WITH_OBJECTNESS:
        scores = scores[..., :1] * scores[..., 1:]
    return rows[..., :4], scoring.best_two(scores[..., : decoding.classes])


def _greedily_kept(candidates: np.ndarray, decoding: Decoding) -> list[int]:
    left, kept = np.argsort(-candidates[:, 4], kind="stable"), list[int]()
    left = left[candidates[left, 4] > np.float32(decoding.min_score)]
    if decoding.kind == ORIENTED and decoding.layout in SUPPRESSED:
        return left[rotated.are_free(candidates[left], decoding.iou)][: decoding.max_boxes].tolist()
    while len(left) and len(kept) < decoding.max_boxes:
        kept.append(left[0])
        best, left = candidates[left[0]], left[1:]
        if decoding.layout in SUPPRESSED:
            covered = overlaps(best[None, :4], candidates[left, :4])[0] > np.float32(decoding.iou)
            left = left[~(covered & (candidates[left, 5] == best[5]))]
    return kept
