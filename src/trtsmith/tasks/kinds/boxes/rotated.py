"""Suppresses oriented boxes as Ultralytics does.

A box goes if any better candidate of its class overlaps it, even one that goes itself. The overlap
is ProbIoU: 1 less the Hellinger distance between the normal distributions that the boxes spread as.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from trtsmith.graph.terms import Term

_TINY, _AT_ONCE = 1e-7, 512
_IN_NUMPY = {"Cos": np.cos, "Sin": np.sin, "Log": np.log, "Exp": np.exp, "Sqrt": np.sqrt}


def _overlap(boxes: Sequence[Any], others: Sequence[Any], apply: Callable[[Any, str], Any]) -> Any:
    """Each side is four edges and an angle: arrays or terms, which broadcast with the other's."""

    def spread(x1: Any, y1: Any, x2: Any, y2: Any, angle: Any) -> tuple[Any, ...]:
        along, across = ((b - a) * (b - a) / 12 for a, b in ((x1, x2), (y1, y2)))
        cos, sin = apply(angle, "Cos"), apply(angle, "Sin")
        xx, yy = along * cos * cos + across * sin * sin, along * sin * sin + across * cos * cos
        root = apply(along * across, "Sqrt")  # Of the determinant.
        return (x1 + x2) / 2, (y1 + y2) / 2, xx, yy, (along - across) * cos * sin, root

    a, b = spread(*boxes), spread(*others)
    dx, dy, xx, yy, xy = a[0] - b[0], a[1] - b[1], a[2] + b[2], a[3] + b[3], a[4] + b[4]
    determinant = xx * yy - xy * xy
    apart = (xx * dy * dy + yy * dx * dx - 2 * xy * dx * dy) / (4 * (determinant + _TINY))
    unlike = apply(determinant / (4 * a[5] * b[5] + _TINY) + _TINY, "Log") / 2
    return 1 - apply(1 - apply(-(apart + unlike).clip(_TINY, 100), "Exp") + _TINY, "Sqrt")


def overlaps(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Compare each row of the evidence with each other. Its last column is the angle."""
    a, b = (each[:, [0, 1, 2, 3, -1]].T for each in (rows, others))
    with np.errstate(all="ignore"):
        return _overlap(list(a[:, :, None]), list(b[:, None]), lambda x, op: _IN_NUMPY[op](x))


def are_free(ranked: np.ndarray, iou: float) -> np.ndarray:
    """Tell which of the evidence's rows, best first, are kept."""
    free = np.ones(len(ranked), bool)
    for start in range(0, len(ranked), _AT_ONCE):
        better = ranked[start : start + _AT_ONCE]
        strikes = (overlaps(better, ranked) > iou) & (better[:, 5, None] == ranked[:, 5])
        free &= ~np.triu(strikes, start + 1).any(0)
    return free


def free_in_graph(columns: Sequence["Term"], scores: "Term", iou: float, count: int) -> "Term":
    """Return the scores that are kept of `count` sorted ones.

    The columns are the edges, the labels and the angles.
    """
    places = scores * 0 + np.arange(count)  # A constant triangle would be most of the plan.
    a, b = ([each.unsqueeze(axis) for each in (*columns, places)] for axis in (2, 1))
    covered = _overlap([*a[:4], a[5]], [*b[:4], b[5]], lambda x, op: x.op(op)) > iou
    strikes = covered & a[4].equals(b[4]) & (a[6] < b[6])
    return scores.where(strikes.astype(np.float32).reduce("Max", 1) < 0.5, 0)
