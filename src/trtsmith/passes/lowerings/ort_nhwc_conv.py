"""A convolution whose data and weights have their channels last."""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import fused, lowering
from trtsmith.passes.lowerings.operands import channels_first, channels_last, operands, settings


@lowering("com.microsoft::NhwcConv")
def ort_nhwc_conv(node: ir.Node, add: Form) -> ir.Value | None:
    x, weight = operands(node, 2)
    if weight.shape is None:
        return None
    rank, stored = len(weight.shape), constant(weight)
    kernel = channels_first(add, weight, rank) if stored is None else np.moveaxis(stored, -1, 1)
    inputs = channels_first(add, x, rank), kernel, *node.inputs[2:]
    return channels_last(add, add("Conv", *inputs, **settings(node, *fused.CONVOLVING)), rank)
