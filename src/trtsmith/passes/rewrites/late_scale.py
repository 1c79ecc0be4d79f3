"""Attention's scale is applied to the scores, and not to the queries and the keys.

TensorRT-RTX's attention kernel scales its scores itself, in FP32. Scaled operands are copied first.

Queries that another product reads too, as relative positions do, take the scale themselves. RTX
would else merge the two products, and then fuse no attention.
"""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import number

_AHEAD_OF_SOFTMAX = ("Add", "Cast", "Reshape", "Where")
_MOST_STEPS = 8


@rewrite(order=170, by_layer=False)
def late_scale(node: ir.Node, add: Form) -> ir.Value | None:
    dtype = node.outputs[0].dtype
    if node.op_type != "MatMul" or not (
        dtype and dtype.is_floating_point() and _gives_scores(node)
    ):
        return None
    (queries, first, to_queries), (keys, second, to_keys) = map(_scale_ahead, node.inputs)
    if not 1 / 64 <= first * second < 1:  # Else FP16 has too little room.
        return None
    scale = np.array(first * second, dtype.numpy())
    readers = {*queries.consumers()} - {node} if queries and not to_queries else ()
    is_shared = any(each.op_type == "MatMul" for each in readers)
    if is_shared and second == 1:
        return None
    queries, keys = _moved(add, queries, to_queries), _moved(add, keys, to_keys)
    if is_shared:
        return add("MatMul", add("Mul", queries, scale), keys)
    return add("Mul", add("MatMul", queries, keys), scale)


def _gives_scores(node: ir.Node, steps: int = _MOST_STEPS) -> bool:
    return steps > 0 and any(
        reader.op_type == "Softmax"
        or (reader.op_type in _AHEAD_OF_SOFTMAX and _gives_scores(reader, steps - 1))
        for reader in node.successors()
    )


def _scale_ahead(value: ir.Value | None) -> tuple[ir.Value | None, float, list[ir.Node]]:
    """Return it unscaled, the scale, and the split into heads if that follows, as in Whisper."""
    earlier, moves = value, list[ir.Node]()
    while earlier and len(earlier.uses()) == 1 and (node := earlier.producer()):
        if node.op_type not in ("Reshape", "Transpose"):
            data, scale = _unscaled(earlier)
            return (value, 1.0, []) if scale == 1 and moves else (data, scale, moves)
        earlier, moves = node.inputs[0], [node, *moves]
    return *_unscaled(value), []


def _moved(add: Form, value: ir.Value | None, moves: list[ir.Node]) -> ir.Value | None:
    for node in moves:
        value = add(node.op_type, value, *node.inputs[1:], **node.attributes)
    return value


def _unscaled(value: ir.Value | None) -> tuple[ir.Value | None, float]:
    node = value.producer() if value else None
    if node is not None and node.op_type == "Div" and (divisor := number(node.inputs[1])):
        return node.inputs[0], 1 / divisor
    if node is not None and node.op_type == "Mul":
        for data, factor in (node.inputs, node.inputs[::-1]):
            if scale := number(factor):
                return data, scale
    return value, 1.0
