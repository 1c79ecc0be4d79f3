"""QuantizeLinear to any integer type, with any zero point."""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import lowering, quantised
from trtsmith.passes.lowerings.operands import operands


@lowering("QuantizeLinear", "com.microsoft::QuantizeLinear")
def quantize_linear(node: ir.Node, add: Form) -> ir.Value | None:
    data, scale, zero = operands(node, 3)
    dtype = zero.dtype if zero else node.outputs[0].dtype or ir.DataType.UINT8
    by_channel = scale.shape is None or any(size != 1 for size in scale.shape)
    if not dtype or not dtype.is_integer() or (by_channel and data.shape is None):
        return None
    return quantised.stored(add, quantised.quantise(node, add, dtype), dtype)
