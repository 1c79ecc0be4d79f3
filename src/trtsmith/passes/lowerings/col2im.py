"""Col2Im sums, one axis at a time, the few blocks that cover each pixel."""

import math

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.graph.terms import is_typed, operands
from trtsmith.passes.lowerings import lowering


@lowering("Col2Im")
def col2im(node: ir.Node, add: Form) -> ir.Value | None:
    x, image, block = operands(node, add, 3)
    if not is_typed(node) or (rank := image.value.shape[0]) not in (1, 2, 3):
        return None
    strides, dilations = (node.attributes.get_ints(n, [1] * rank) for n in ("strides", "dilations"))
    pads, axes = node.attributes.get_ints("pads", [0] * 2 * rank), range(rank)
    kernel = [block.take(axis) for axis in axes]
    spans = [(kernel[axis] - 1) * dilations[axis] + 1 for axis in axes]
    counts = [(image.take(a) + pads[a] + pads[rank + a] - spans[a]) / strides[a] + 1 for a in axes]
    batch, channels = x.size(0), x.size(1) / math.prod(kernel[1:], start=kernel[0])
    y = x.reshape(batch * channels, *kernel, *counts)
    y = y.transpose(0, *(1 + axis + half for axis in axes for half in (0, rank)))
    y = y.reshape(batch * channels, *(kernel[axis] * counts[axis] for axis in axes))
    for axis, stride, dilation in zip(axes, strides, dilations, strict=True):
        pixels = image.take(axis).count() + pads[axis]
        blocks = pixels / stride - ((spans[axis] + stride - 1) / stride).count().trailing(1)
        within = pixels - blocks * stride
        covers = (blocks >= 0) & (blocks < counts[axis]) & (within < spans[axis])
        covers &= (within % dilation).equals(0)
        places = (within / dilation * counts[axis] + blocks).where(covers, 0)
        y = y.take(places, 1 + axis).where(covers.trailing(rank - 1 - axis), 0)
        y = y.reduce("Sum", 1 + axis)
    return y.reshape(batch, channels, image).value
