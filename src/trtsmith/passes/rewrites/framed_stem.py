"""A 1-D convolution with a long stride on few channels reads frames of that stride as channels.

Audio models begin so. TensorRT-RTX runs it without tensor cores, as it is.
"""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.graph.rounding import NARROW
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.convolution import any_convolution, pad_channels

_FEW_CHANNELS, _LEAST_STRIDE, _LEAST_FILTERS = 2, 8, 16


@rewrite(order=32)
def framed_stem(node: ir.Node, add: Form) -> ir.Value | None:
    conv = any_convolution(node)
    if conv is None or not conv.is_dense or len(conv.kernel) != 1 or conv.data.dtype not in NARROW:
        return None  # In FP32, tensor cores would cost digits.
    (filters, channels, taps), (stride,) = conv.weight.shape, conv.strides
    if channels > _FEW_CHANNELS or filters < _LEAST_FILTERS or not _LEAST_STRIDE <= stride <= taps:
        return None
    spare = -taps % stride
    padded = add("Pad", conv.data, [0, 0, conv.pads[0], 0, 0, conv.pads[1] + spare])
    whole = add("Mul", add("Div", add("Gather", add("Shape", padded), [2]), stride), stride)
    steps = add("Transpose", add("Slice", padded, [0], whole, [2]), perm=[0, 2, 1])
    frames = add("Transpose", add("Reshape", steps, [0, -1, stride * channels]), perm=[0, 2, 1])
    filled = np.pad(conv.weight, [(0, 0), (0, 0), (0, spare)])
    weight = filled.transpose(0, 2, 1).reshape(filters, -1, stride * channels).transpose(0, 2, 1)
    return add("Conv", *pad_channels(add, frames, weight, 8), *node.inputs[2:])
