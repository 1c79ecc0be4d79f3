"""Self-attention whose projection is a product of 8-bit integers."""

from collections.abc import Sequence

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import fused, lowering, quantised
from trtsmith.passes.lowerings.operands import operands, plus


@lowering("com.microsoft::QAttention")
def ort_quantised_attention(node: ir.Node, add: Form) -> Sequence[ir.Value | None] | None:
    x, weight, bias, x_scale, weight_scale, mask, x_zero, weight_zero, past = operands(node, 9)
    sides = quantised.centred(add, x, x_zero), quantised.centred(add, weight, weight_zero)
    sums = quantised.product(add, "MatMul", *sides)
    projected = plus(add, quantised.scaled(add, sums, x_scale, weight_scale), bias)
    return fused.self_attention(node, add, projected, mask, past)
