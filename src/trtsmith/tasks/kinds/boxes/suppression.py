"""Greedy suppression of overlapping boxes within each class, for any number of candidates.

Each turn of a loop takes the best boxes that are left. One that no better one among them can still
strike out is kept, and all that it overlaps go. The best is always kept, so every turn gains; and
the result is that of greedy suppression, however long a chain of overlaps is. A usual frame needs
one turn. The loop ends when no box is left that could still be among the best.

A loop cannot be part of a CUDA graph. `suppressed_in_rounds` has none, and tells where it fails.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtsmith.graph.edit import WIDE
from trtsmith.graph.terms import Term

AT_ONCE = 128
_LINKS = 4  # How many boxes of one chain a turn can keep.
_ROUNDS = 24  # Each settles one more link of every chain, and the last confirms.


def suppressed(edges: Sequence[Term], scores: Term, labels: Term, iou: float, most: int) -> Term:
    """Return the scores of the boxes that are kept, and 0 for all others.

    Each term has the shape (frames, candidates). A score of 0 stands for no candidate.
    """
    outer, kinds = scores.add, ir.DataType
    name = f"{outer.node.name}{WIDE}turn"
    turn, going, *carried = (
        ir.val(outer.editor.name(f"{name}_input"), dtype, [None] * rank)
        for dtype, rank in ((kinds.INT64, 0), (kinds.BOOL, 0), (kinds.FLOAT, 2), (kinds.FLOAT, 2))
    )
    end = ir.node("Identity", [going], name=outer.node.name)
    body = ir.Graph([turn, going, *carried], [], nodes=[end], name=name)
    add, nothing = outer.at(end), scores * 0
    columns = [Term(add, each.value) for each in (*edges, labels)]
    left, kept, zeros = (Term(add, each) for each in (*carried, nothing.value))
    left, kept = _turn(columns, left, kept, zeros, iou)
    best = left.reduce("Max", 1)
    settled = (kept > best.trailing(1)).astype(np.int32).reduce("Sum", 1)
    undecided = best.where(settled < most, 0).reduce("Max", 0) > 0
    body.outputs.extend(each.value for each in (undecided, left, kept))
    body.remove(end, safe=True)
    results = outer.several(2, "Loop", None, np.True_, scores.value, nothing.value, body=body)
    for value in results:
        value.type, value.shape = scores.value.type, scores.value.shape
    return Term(outer, results[1])


def suppressed_in_rounds(
    columns: Sequence[Term], scores: Term, iou: float, count: int
) -> tuple[Term, Term]:
    """Return the scores that are kept of `count` sorted ones, and by frame whether they are sure.

    The columns are the edges and the labels. Only greedy suppression's result survives a round.
    """
    strikes = _covers(columns, columns, iou) * np.triu(np.ones((count, count)), 1)
    kept = before = present = (scores > 0).astype(np.float32).unsqueeze(1)
    for _ in range(_ROUNDS):
        before, kept = kept, present.where(kept @ strikes < 0.5, 0)
    changes = (kept - before).op("Abs").reduce("Max", 1, 2)
    return scores * kept.take(0, 1), changes < 0.5


def _turn(
    columns: Sequence[Term], left: Term, kept: Term, nothing: Term, iou: float
) -> tuple[Term, Term]:
    scores, places = left.largest(AT_ONCE)
    own, present = [each.pick(places) for each in columns], (scores > 0).astype(np.float32)
    strikes = _covers(own, own, iou) * np.triu(np.ones((AT_ONCE, AT_ONCE)), 1)
    # What escapes all that may be kept is sure; what escapes all that is sure may be kept.
    sure = present
    for _ in range(2 * _LINKS - 1):
        sure = present * (1 - (sure.trailing(1) * strikes).reduce("Max", 1))
    taken = nothing.op("ScatterElements", places, sure, axis=1) > 0
    struck = (sure.trailing(1) * _covers(own, columns, iou)).reduce("Max", 1) > 0
    return left.where(~(taken | struck), 0), left.where(taken, kept)


def _covers(boxes: Sequence[Term], others: Sequence[Term], iou: float) -> Term:
    """Return 1 where a box, along axis 1, overlaps another of its class by more than `iou`."""
    a, b = [each.unsqueeze(2) for each in boxes], [each.unsqueeze(1) for each in others]
    width, height = ((a[i + 2].at_most(b[i + 2]) - a[i].at_least(b[i])).at_least(0) for i in (0, 1))
    shared, areas = width * height, [(x[2] - x[0]) * (x[3] - x[1]) for x in (a, b)]
    covered = shared / (areas[0] + areas[1] - shared) > iou
    return (covered & a[4].equals(b[4])).astype(np.float32)
