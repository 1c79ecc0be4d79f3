"""A vector times a stack of matrices is a matrix of one row times them."""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.graph.terms import is_typed, operands
from trtsmith.passes.lowerings import lowering


@lowering("MatMul")
def vector_product(node: ir.Node, add: Form) -> ir.Value | None:
    left, right = operands(node, add, 2)
    if not is_typed(node) or left.rank != 1 or right.rank < 3:
        return None
    return (left.unsqueeze(0) @ right).op("Squeeze", [-2]).value
