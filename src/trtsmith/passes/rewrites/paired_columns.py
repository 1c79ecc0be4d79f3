"""A 3x3 convolution with 32 filters on a large image computes two columns at once, as 64.

That is a third more arithmetic, but Hopper's fast convolution kernels start at 64 filters.
"""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.convolution import fixed_sizes, plain_convolution

_FILTERS = 32
_LEAST_PIXELS = 128 * 128  # Below this, the copy that unpairs the columns eats the gain.


@rewrite(order=90, targets=("sm90",))
def paired_columns(node: ir.Node, add: Form) -> ir.Value | None:
    conv = plain_convolution(node)
    if conv is None or (sizes := fixed_sizes(conv.data)) is None:
        return None
    channels, height, width = sizes
    if conv.weight.shape != (_FILTERS, channels, 3, 3) or {*conv.strides, *conv.pads} != {1}:
        return None
    if channels < _FILTERS or width % 2 or height * width < _LEAST_PIXELS:
        return None
    shifted = [np.pad(conv.weight, [(0, 0)] * 3 + [sides]) for sides in ((0, 1), (1, 0))]
    bias = conv.tiled_bias(2)
    pairs = add("Conv", conv.data, np.concatenate(shifted), *bias, pads=[1] * 4, strides=[1, 2])
    pixels = add("Transpose", pairs, perm=[0, 2, 3, 1])
    pixels = add("Reshape", pixels, [0, height, width, _FILTERS])
    return add("Transpose", pixels, perm=[0, 3, 1, 2])
