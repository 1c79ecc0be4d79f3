"""A matrix product from quantised tensors to a quantised one."""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import lowering, quantised
from trtsmith.passes.lowerings.operands import operands


@lowering("QLinearMatMul")
def qlinear_matmul(node: ir.Node, add: Form) -> ir.Value | None:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands(node, 8)
    if not all(map(quantised.is_integer, (a_zero, b_zero, zero))):
        return None
    sides = quantised.centred(add, a, a_zero, 1), quantised.centred(add, b, b_zero)
    sums = quantised.product(add, "MatMul", *sides)
    scales = quantised.laid_out(add, a_scale, 1), quantised.laid_out(add, b_scale)
    unrounded = quantised.scaled(add, sums, *scales, over=quantised.laid_out(add, scale, 1))
    steps = quantised.rounded(add, unrounded, quantised.laid_out(add, zero, 1), zero.dtype)
    return quantised.stored(add, steps, zero.dtype)
