"""A Gemm of 8-bit integers, whose result is quantised only if it has a scale."""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import lowering, quantised
from trtsmith.passes.lowerings.operands import number, operands, plus, settings


@lowering("com.microsoft::QGemm")
def ort_quantised_gemm(node: ir.Node, add: Form) -> ir.Value:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = operands(node, 9)
    by_row = node.attributes.get_int("transB", 0)
    left, right = quantised.centred(add, a, a_zero), quantised.centred(add, b, b_zero, by_row)
    sums = quantised.product(add, "Gemm", left, right, **settings(node, "transA", "transB"))
    sums = plus(add.wide, sums, bias and quantised.steps(add, bias))
    result = quantised.scaled(add, sums, number(node, "alpha", 1), a_scale, b_scale, over=scale)
    if scale is None:
        return result
    steps = quantised.rounded(add, result, quantised.laid_out(add, zero), zero.dtype)
    return quantised.stored(add, steps, zero.dtype)
