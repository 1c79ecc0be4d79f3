"""DeformConv samples the input at each tap's own place, and then is a 1x1 convolution."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form
from trtsmith.graph.terms import Term, is_typed, operands, term
from trtsmith.passes.lowerings import lowering


@lowering("DeformConv", opset=20)  # GridSample takes volumes from here on.
def deform_conv(node: ir.Node, add: Form) -> ir.Value | None:
    x, weight, offset, bias, mask = operands(node, add, 5)
    if not is_typed(node) or x.rank > 5:
        return None
    kernel = node.attributes.get_ints("kernel_shape") or weight.value.shape[2:]
    if not all(isinstance(size, int) for size in kernel):
        return None
    rank, taps, groups = len(kernel), math.prod(kernel), node.attributes.get_int("offset_group", 1)
    batch, channels, places = x.size(0) * groups, x.size(1), offset.sizes(2)
    stacked = [offset.size(2) * taps, offset.sizes(3)]  # The taps lie along the first axis.
    shifts = offset.wide.reshape(batch, taps, rank, places)
    grid = [
        _coordinates(node, shifts.take(axis, 2), x.size(2 + axis), kernel, axis)
        .reshape(batch, *stacked, 1)
        for axis in reversed(range(rank))
    ]  # fmt: skip
    planes = x.reshape(batch, channels / groups, x.sizes(2))
    if rank == 1:  # A line is sampled as an image of one row.
        planes, grid = planes.unsqueeze(2), [grid[0].unsqueeze(1), grid[0].unsqueeze(1) * 0]
    sampled = term(add.wide, "GridSample", planes, term(add.wide, "Concat", *grid, axis=-1))
    columns = Term(add, sampled.value).reshape(batch, channels / groups, taps, places)
    if mask is not None:
        columns *= mask.reshape(batch, 1, taps, places)
    if (array := constant(weight.value)) is not None:
        flat = array.reshape(len(array), -1, *[1] * rank)
    else:
        flat = weight.reshape(weight.size(0), weight.size(1) * taps, *[1] * rank)
    columns = columns.reshape(x.size(0), channels * taps, places)
    group, more = node.attributes.get_int("group", 1), [] if bias is None else [bias]
    return columns.op("Conv", flat, *more, group=group, kernel_shape=[1] * rank).value


def _coordinates(node: ir.Node, shift: Term, size: Term, kernel: Sequence[int], axis: int) -> Term:
    """Return each tap's place along one axis, from -1 to 1 as GridSample wants it."""
    rank = len(kernel)
    stride, dilation, pad = (
        node.attributes.get_ints(name, [default] * rank)[axis]
        for name, default in (("strides", 1), ("dilations", 1), ("pads", 0))
    )
    taps = np.indices(kernel)[axis].reshape(-1, *[1] * rank) * dilation - pad
    whole = (shift.size(2 + axis).count() * stride).trailing(rank - 1 - axis) + taps
    return (2 * shift + (2 * whole + 1 - size).to(shift.dtype)) / size.to(shift.dtype)
