"""DequantizeLinear from any integer type, with any zero point."""

import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import lowering, quantised
from trtsmith.passes.lowerings.operands import operands


@lowering("DequantizeLinear", "com.microsoft::DequantizeLinear")
def dequantize_linear(node: ir.Node, add: Form) -> ir.Value | None:
    data, scale = operands(node, 2)
    by_channel = scale.shape is None or any(size != 1 for size in scale.shape)
    if not quantised.is_integer(data) or (by_channel and data.shape is None):
        return None
    lookup = data.producer()
    if lookup and lookup.op_type == "Gather" and not by_channel:  # A table can then be narrowed.
        table, indices = operands(lookup, 2)
        if constant(table) is not None:
            floats = quantised.dequantise(node, add, table)
            return add.at(lookup)("Gather", floats, indices, **lookup.attributes)
    return quantised.dequantise(node, add, data)
