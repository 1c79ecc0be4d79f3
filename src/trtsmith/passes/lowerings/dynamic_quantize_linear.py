"""Quantising a tensor by its own range."""

from collections.abc import Sequence

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import lowering, quantised
from trtsmith.passes.lowerings.operands import operands


@lowering("DynamicQuantizeLinear")
def dynamic_quantize_linear(node: ir.Node, add: Form) -> Sequence[ir.Value]:
    steps, scale, zero = quantised.quantise_dynamically(add, operands(node, 1)[0])
    steps, zero = (quantised.stored(add, each, ir.DataType.UINT8) for each in (steps, zero))
    return steps, scale, zero
