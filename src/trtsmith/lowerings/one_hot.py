"""OneHot with a depth that follows a shape compares each index with every place."""

import onnx_ir as ir

from trtsmith.lowerings.form import Form
from trtsmith.lowerings.terms import INT64, is_typed, operands

OPERATORS = ("OneHot",)


def lower(node: ir.Node, add: Form) -> ir.Value | None:
    indices, depth, values = operands(node, add, 3)
    if not is_typed(node):
        return None
    axis = node.attributes.get_int("axis", -1) % (indices.rank + 1)
    later = indices.rank - axis
    depth, indices = depth.to(INT64).op("Squeeze"), indices.to(INT64).unsqueeze(axis)
    hot = indices.where(indices >= 0, indices + depth).equals(depth.count().trailing(later))
    return values.take(1).where(hot, values.take(0)).value
