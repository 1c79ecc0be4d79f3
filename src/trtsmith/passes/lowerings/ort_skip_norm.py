"""A residual and a bias, and then a layer norm or its simplified form."""

from collections.abc import Sequence

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import fused, lowering
from trtsmith.passes.lowerings.operands import number, operands, plus


@lowering(
    "com.microsoft::SkipLayerNormalization", "com.microsoft::SkipSimplifiedLayerNormalization"
)
def ort_skip_norm(node: ir.Node, add: Form) -> Sequence[ir.Value | None]:
    x, skip, gamma, fourth, fifth = operands(node, 5)
    epsilon = number(node, "epsilon", 1e-12)
    if node.op_type == "SkipLayerNormalization":
        total = plus(add, x, skip, fifth)
        result = add("LayerNormalization", total, gamma, fourth, epsilon=float(epsilon))
    else:
        total = plus(add, x, skip, fourth)
        result = add("Mul", add("Mul", total, fused.inverse_rms(add, total, [-1], epsilon)), gamma)
    return result, None, None, total
