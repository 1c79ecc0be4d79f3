"""A convolution from quantised tensors to a quantised one."""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import fused, lowering, quantised
from trtsmith.passes.lowerings.operands import (
    channels_first,
    channels_last,
    operands,
    plus,
    settings,
)


@lowering("QLinearConv", "com.microsoft::QLinearConv")
def qlinear_conv(node: ir.Node, add: Form) -> ir.Value | None:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, bias = operands(node, 9)
    if weight.shape is None:
        return None
    rank, last = len(weight.shape), node.attributes.get_int("channels_last", 0)
    data = quantised.centred(add, x, x_zero)
    data = channels_first(add, add("Identity", data), rank) if last else data
    kernel = quantised.centred(add, weight, weight_zero, rank - 1)
    sums = quantised.product(add, "Conv", data, kernel, **settings(node, *fused.CONVOLVING))
    offset, by_channel = (quantised.laid_out(add, each, rank - 2) for each in (bias, weight_scale))
    sums = plus(add.wide, sums, offset)
    unrounded = quantised.scaled(add, sums, x_scale, by_channel, over=scale)
    steps = quantised.rounded(add, unrounded, quantised.laid_out(add, zero), zero.dtype)
    steps = channels_last(add.wide, steps, rank) if last else steps
    return quantised.stored(add, steps, zero.dtype)
