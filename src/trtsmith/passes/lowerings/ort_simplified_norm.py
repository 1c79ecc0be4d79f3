"""ONNX Runtime's RMS norm, which it keeps in the standard's domain."""

from collections.abc import Sequence

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import fused, lowering
from trtsmith.passes.lowerings.operands import number, operands


@lowering("SimplifiedLayerNormalization")
def ort_simplified_norm(node: ir.Node, add: Form) -> Sequence[ir.Value] | None:
    x, scale = operands(node, 2)
    if (axis := node.attributes.get_int("axis", -1)) >= 0:
        if x.shape is None:
            return None
        axis -= len(x.shape)
    inverse = fused.inverse_rms(add, x, range(axis, 0), number(node, "epsilon", 1e-5))
    return add("Mul", add("Mul", x, inverse), scale), inverse
