"""A convolution of 8-bit integers."""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import lowering, quantised
from trtsmith.passes.lowerings.operands import operands


@lowering("ConvInteger")
def conv_integer(node: ir.Node, add: Form) -> ir.Value | None:
    x, weight, x_zero, weight_zero = operands(node, 4)
    if weight.shape is None:
        return None
    data = quantised.centred(add, x, x_zero)
    kernel = quantised.centred(add, weight, weight_zero, len(weight.shape) - 1)
    return quantised.integer_product(add, "Conv", data, kernel, **node.attributes)
