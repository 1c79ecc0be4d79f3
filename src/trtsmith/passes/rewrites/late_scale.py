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
    (queries, first), (keys, second) = (_unscaled(add, each) for each in node.inputs)
    if not 1 / 64 <= first * second < 1:  # Else FP16 has too little room.
        return None
    scale = np.array(first * second, dtype.numpy())
    if queries and any(each.op_type == "MatMul" for each in {*queries.consumers()} - {node}):
        return None if second == 1 else add("MatMul", add("Mul", queries, scale), keys)
    return add("Mul", add("MatMul", queries, keys), scale)


def _is_read_once(node: ir.Node) -> bool:
    return all(each and len(each.uses()) == 1 for each in (node.inputs[0], node.outputs[0]))


def _gives_scores(node: ir.Node, steps: int = _MOST_STEPS) -> bool:
    return steps > 0 and any(
        reader.op_type == "Softmax"
        or (reader.op_type in _AHEAD_OF_SOFTMAX and _gives_scores(reader, steps - 1))
        for reader in node.successors()
    )


def _unscaled(add: Form, value: ir.Value | None) -> tuple[ir.Value | None, float]:
    """The scale may be ahead of the split into heads, as in Whisper."""
    node = value.producer() if value else None
    if node is not None and node.op_type in ("Reshape", "Transpose") and _is_read_once(node):
        data, earlier = _unscaled(add, node.inputs[0])
        if earlier != 1:
            return add(node.op_type, data, *node.inputs[1:], **node.attributes), earlier
    if node is not None and node.op_type == "Div" and (divisor := number(node.inputs[1])):
        return node.inputs[0], 1 / divisor
    if node is not None and node.op_type == "Mul":
        for data, factor in (node.inputs, node.inputs[::-1]):
            if scale := number(factor):
                return data, scale
    return value, 1.0
