"""A widely dilated convolution to fewer channels becomes a 1x1 one, and a sum of shifted parts.

The wide input is then read once and in order, in place of once for each tap.
"""

import functools

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.convolution import TO_THE_END, any_convolution

_LEAST_DILATION, _MOST_TAPS = 8, 9


@rewrite(order=230, timed_only=True)
def shifted_sums(node: ir.Node, add: Form) -> ir.Value | None:
    conv = any_convolution(node)
    if conv is None or conv.groups > 1 or set(conv.strides) != {1}:
        return None
    (filters, channels), rank = conv.weight.shape[:2], len(conv.kernel)
    taps = list(np.ndindex(conv.kernel))
    if (
        max(conv.dilations) < _LEAST_DILATION
        or channels <= filters
        or not 1 < len(taps) <= _MOST_TAPS
    ):
        return None
    weight = np.moveaxis(conv.weight.reshape(filters, channels, -1), 2, 0)
    products = add("Conv", conv.data, weight.reshape(-1, channels, *[1] * rank))
    padded = add("Pad", products, [0, 0, *conv.pads[:rank], 0, 0, *conv.pads[rank:]])

    def part(index: int, tap: tuple[int, ...]) -> ir.Value:
        starts = np.multiply(tap, conv.dilations).tolist()
        ends = (np.subtract(tap, conv.kernel) + 1) * conv.dilations
        own = [(index + 1) * filters, *(int(end) or TO_THE_END for end in ends)]
        return add("Slice", padded, [index * filters, *starts], own, list(range(1, 2 + rank)))

    total = functools.reduce(functools.partial(add, "Add"), [part(*x) for x in enumerate(taps)])
    return total if conv.bias is None else add("Add", total, conv.bias.reshape(-1, *[1] * rank))
