"""A product of 8-bit integers that gives floats. The left side may be quantised on the way."""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import lowering, quantised
from trtsmith.passes.lowerings.operands import operands, plus


@lowering("com.microsoft::DynamicQuantizeMatMul", "com.microsoft::MatMulIntegerToFloat")
def ort_matmul_to_float(node: ir.Node, add: Form) -> ir.Value:
    left: quantised.Steps
    if node.op_type == "DynamicQuantizeMatMul":
        a, b, b_scale, b_zero, bias = operands(node, 5)
        steps, a_scale, zero = quantised.quantise_dynamically(add, a)
        left = add.wide("Sub", steps, zero)
    else:
        a, b, a_scale, b_scale, a_zero, b_zero, bias = operands(node, 7)
        left = quantised.centred(add, a, a_zero)
    sums = quantised.product(add, "MatMul", left, quantised.centred(add, b, b_zero))
    return plus(add, quantised.scaled(add, sums, a_scale, b_scale), bias)
