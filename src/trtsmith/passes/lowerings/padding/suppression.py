"""Greedy suppression of overlapping boxes, as a loop whose memory is that of the scores.

Each turn takes the best box that is left in every class of every picture, and strikes out those
that it overlaps. The loop ends when none is left. Equal scores go to the earlier box.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.graph.names import MARK
from trtsmith.passes.lowerings.operands import count_to, size_of

# TensorRT-RTX 1.6 cannot compile a loop that holds an infinite constant.
_LOWEST, _NOUGHT = np.finfo(np.float32).min, np.float32(0)


def suppressed(
    add: Form,
    boxes: ir.Value,
    scores: ir.Value,
    eligible: ir.Value,
    overlap: ir.Value | None,
    turns: ir.Value,
) -> ir.Value:
    """Return the boxes' indices as (pictures, classes, turns), best first, and then -1."""
    first, second = add.several(2, "Split", boxes, [2, 2], axis=2)
    if add.node.attributes.get_int("center_point_box", 0):
        half = add("Mul", second, np.float32(0.5))
        ends = add("Sub", first, half), add("Add", first, half)
    else:
        ends = add("Min", first, second), add("Max", first, second)
    edges = [add("Gather", end, index, axis=2) for end in ends for index in (0, 1)]
    left = add("Where", eligible, 1, add("Expand", 0, add("Shape", scores)))
    picks = add("Expand", -1, add("Concat", add("Shape", scores, end=2), turns, axis=0))
    places, slots = count_to(add, size_of(add, scores, 2)), count_to(add, turns)
    body = _body(add, edges, scores, places, slots, overlap)
    carried = add.several(2, "Loop", add("Squeeze", turns, [0]), np.True_, left, picks, body=body)
    for value, inner in zip(carried, body.inputs[2:], strict=True):
        value.type, value.shape = inner.type, inner.shape
    return carried[1]


def _body(
    outer: Form,
    edges: Sequence[ir.Value],
    scores: ir.Value,
    places: ir.Value,
    slots: ir.Value,
    overlap: ir.Value | None,
) -> ir.Graph:
    kinds, name = ir.DataType, f"{outer.node.name}{MARK}turn"
    turn, going, left, picks = (
        ir.val(outer.editor.name(f"{name}_input"), dtype, [None] * rank)
        for dtype, rank in ((kinds.INT64, 0), (kinds.BOOL, 0), (kinds.INT64, 3), (kinds.INT64, 3))
    )
    end = ir.node("Identity", [going], name=outer.editor.name(name))
    body = ir.Graph([turn, going, left, picks], [], nodes=[end], name=name)
    add = outer.at(end)
    present = add("Greater", left, 0)
    ranks = add("Where", present, add("Max", scores, _LOWEST), _LOWEST)
    best = add("And", present, add("Equal", ranks, add("ReduceMax", ranks, [2])))
    pick = add("ReduceMin", add("Where", best, places, outer("ReduceMax", places)), [2])
    own = [
        add("Unsqueeze", add("GatherElements", e, add("Squeeze", pick, [2]), axis=1), [2])
        for e in edges
    ]
    others = [outer("Unsqueeze", edge, [1]) for edge in edges]
    inner = [add("Max" if i < 2 else "Min", own[i], others[i]) for i in range(4)]
    shared = _area(add, inner)
    union = add("Sub", add("Add", _area(add, own), _area(outer, others)), shared)
    covered = add("Greater", add("Div", shared, union), overlap or _NOUGHT)
    struck = add(
        "Or", add("And", covered, add("Greater", shared, _NOUGHT)), add("Equal", places, pick)
    )
    now = add("And", add("Equal", slots, turn), add("Greater", add("ReduceMax", left, [2]), 0))
    left = add("Where", struck, 0, left)
    any_left = add("Greater", add("ReduceMax", left, keepdims=0), 0)
    body.outputs.extend([any_left, left, add("Where", now, pick, picks)])
    body.remove(end, safe=True)
    return body


def _area(add: Form, edges: Sequence[ir.Value]) -> ir.Value:
    height, width = (add("Max", add("Sub", edges[i + 2], edges[i]), _NOUGHT) for i in (0, 1))
    return add("Mul", height, width)
