"""Self-attention with its projection. It shares only a name with ONNX's Attention."""

from collections.abc import Sequence

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import fused, lowering
from trtsmith.passes.lowerings.operands import operands, plus


@lowering("com.microsoft::Attention")
def ort_attention(node: ir.Node, add: Form) -> Sequence[ir.Value | None] | None:
    x, weight, bias, mask, past, attention_bias = operands(node, 6)
    projected = plus(add, add("MatMul", x, weight), bias)
    return fused.self_attention(node, add, projected, mask, past, attention_bias)
