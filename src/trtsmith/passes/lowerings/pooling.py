"""Pooling gathers each window and reduces it, one axis at a time.

It is for what TensorRT lacks: dilations, MaxPool's indices, and norms other than 1 and 2.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.graph.terms import FLOAT, Term, is_typed, lowest, operands
from trtsmith.passes.lowerings import lowering


@dataclass(frozen=True)
class _Windows:
    """The windows along one axis. Each term is taps by windows."""

    axis: int
    places: Term  # Within the input: padding repeats the first tap that is inside.
    inside: Term
    padded: Term  # Whether a tap is inside the input or its stated padding.
    later_axes: int

    def of(self, x: Term, padding: float) -> Term:
        return x.take(self.places, self.axis).where(self.inside.trailing(self.later_axes), padding)


@lowering("AveragePool", "GlobalLpPool", "LpPool", "MaxPool")
def pooling(node: ir.Node, add: Form) -> list[ir.Value | None] | None:
    (x,) = operands(node, add, 1)
    if not is_typed(node):
        return None
    if node.op_type == "MaxPool":
        return _largest(node, x)
    if node.op_type.endswith("LpPool"):
        power = node.attributes.get_int("p", 2)
        y = x.wide.op("Abs").op("Pow", x.like(power))
        if node.op_type == "GlobalLpPool":
            y = y.reduce("Sum", *range(2, x.rank)).trailing(x.rank - 2)
        for windows in _windows(node, x):  # A global one has none.
            y = windows.of(y, 0).reduce("Sum", windows.axis)
        return [y.op("Pow", x.like(1 / power)).value]
    y = x
    for windows in _windows(node, x):
        counted = windows.padded if node.attributes.get_int("count_include_pad") else windows.inside
        counts = counted.to(x.dtype).reduce("Sum", 0).trailing(windows.later_axes)
        y = windows.of(y, 0).reduce("Sum", windows.axis) / counts
    return [y.value]


def _largest(node: ir.Node, x: Term) -> list[ir.Value | None]:
    """The last axis goes first, so that of equal values the first in row-major order is named."""
    planes = x.volume(0, 2).count().reshape(x.sizes(0, 2), *[1] * (x.rank - 2))
    y, indices = x.to(FLOAT) if x.dtype.is_integer() else x, None
    for windows in _windows(node, x):
        axis, taps = windows.axis, windows.of(y, lowest(y.dtype))
        stride = (
            x.volume(2, axis) if node.attributes.get_int("storage_order") else x.volume(axis + 1)
        )
        named = (windows.places * stride).trailing(windows.later_axes)
        if indices is None:
            named = named.op("Expand", taps.sizes())
        else:
            named += indices.take(windows.places, axis)
        indices = named.op("GatherElements", taps.op("ArgMax", axis=axis), axis=axis)
        y, indices = taps.reduce("Max", axis), indices.op("Squeeze", [axis])
    assert indices is not None
    return [y.to(x.dtype).value, (indices + planes * x.volume(2)).value]


def _windows(node: ir.Node, x: Term) -> Iterator[_Windows]:
    kernel = node.attributes.get_ints("kernel_shape", ())
    rank, padding = len(kernel), node.attributes.get_string("auto_pad", "NOTSET")
    strides, dilations = (node.attributes.get_ints(n, [1] * rank) for n in ("strides", "dilations"))
    pads = node.attributes.get_ints("pads", [0] * 2 * rank)
    for axis in reversed(range(rank)):
        size, stride, dilation = x.size(2 + axis), strides[axis], dilations[axis]
        span = (kernel[axis] - 1) * dilation + 1
        before, after = size.like(pads[axis]), size.like(pads[rank + axis])
        if padding.startswith("SAME"):
            count = (size + stride - 1) / stride
            total = ((count - 1) * stride + span - size).at_least(0)
            before = (total + int(padding == "SAME_LOWER")) / 2
            after = total - before
        elif node.attributes.get_int("ceil_mode"):  # No window starts in the padding at the end.
            count = (size + before + after - span + 2 * stride - 1) / stride
            count = count.at_most((size + before + stride - 1) / stride)
        else:
            count = (size + before + after - span + stride) / stride
        places = count.count() * stride - before + np.arange(0, span, dilation)[:, None]
        inside = (places >= 0) & (places < size)
        first = places.where(inside, size - 1).reduce("Min", 0)
        yield _Windows(
            2 + axis, places.where(inside, first), inside, places < size + after, rank - 1 - axis
        )
