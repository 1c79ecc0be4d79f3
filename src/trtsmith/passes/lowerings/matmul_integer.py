"""A matrix product of 8-bit integers."""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import lowering, quantised
from trtsmith.passes.lowerings.operands import operands


@lowering("MatMulInteger")
def matmul_integer(node: ir.Node, add: Form) -> ir.Value:
    a, b, a_zero, b_zero = operands(node, 4)
    left, right = quantised.centred(add, a, a_zero, 1), quantised.centred(add, b, b_zero)
    return quantised.integer_product(add, "MatMul", left, right)
