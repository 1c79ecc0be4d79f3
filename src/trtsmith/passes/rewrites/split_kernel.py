"""A grouped 1-D convolution with a long kernel becomes a sum of ones with short kernels.

Speech models embed positions so. TensorRT-RTX runs only the short ones on tensor cores.
"""

import functools

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.convolution import TO_THE_END, any_convolution

_MOST_TAPS, _LEAST_WIDTH = 31, 16


@rewrite(order=215)
def split_kernel(node: ir.Node, add: Form) -> ir.Value | None:
    conv = any_convolution(node)
    if conv is None or conv.groups == 1 or conv.strides != (1,) or conv.dilations != (1,):
        return None
    _, width, taps = conv.weight.shape
    if taps <= _MOST_TAPS or width < _LEAST_WIDTH:
        return None
    padded, parts = add("Pad", conv.data, [0, 0, conv.pads[0], 0, 0, conv.pads[1]]), []
    for own in np.array_split(np.arange(taps), -(-taps // _MOST_TAPS)):
        earlier, later = int(own[0]), taps - 1 - int(own[-1])  # Counts of the other taps.
        steps = add("Slice", padded, [earlier], [-later or TO_THE_END], [2])
        bias = [] if earlier else conv.tiled_bias(1)
        parts.append(add("Conv", steps, conv.weight[..., own], *bias, group=conv.groups))
    return functools.reduce(functools.partial(add, "Add"), parts)
