"""A depthwise convolution with a large kernel becomes a sum of shifted copies, in one kernel.

In FP16 that is up to twice as fast at large batches. It sums in 16 bits, so each row of taps apart.
"""

import functools

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.convolution import TO_THE_END, any_convolution

_KERNELS = range(5, 10)


@rewrite(order=240, timed_only=True)
def shifted_taps(node: ir.Node, add: Form) -> ir.Value | None:
    conv = any_convolution(node)
    if conv is None or conv.weight.shape[:2] != (conv.groups, 1) or len(conv.kernel) != 2:
        return None
    if set(conv.strides + conv.dilations) != {1} or not all(n in _KERNELS for n in conv.kernel):
        return None
    padded = add("Pad", conv.data, [0, 0, *conv.pads[:2], 0, 0, *conv.pads[2:]])
    pixels, (height, width) = add("Transpose", padded, perm=[0, 2, 3, 1]), conv.kernel

    def tap(row: int, column: int) -> ir.Value:
        ends = [row + 1 - height or TO_THE_END, column + 1 - width or TO_THE_END]
        weight = np.ascontiguousarray(conv.weight[:, 0, row, column])
        return add("Mul", add("Slice", pixels, [row, column], ends, [1, 2]), weight)

    plus = functools.partial(add, "Add")
    rows = [functools.reduce(plus, (tap(r, c) for c in range(width))) for r in range(height)]
    return add("Transpose", functools.reduce(plus, [*rows, *conv.tiled_bias(1)]), perm=[0, 3, 1, 2])
