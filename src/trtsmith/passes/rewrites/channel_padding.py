"""A convolution on a few channels gets zero channels, up to a multiple of four.

TensorRT pads 3 channels itself, but with a constant of the full input's size that it stores in the
plan, once for each exact profile. It does not pad 5 to 7, and runs those on a slow kernel.
"""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.convolution import pad_channels, plain_convolution

_AWKWARD = (3, 5, 6, 7)


@rewrite(order=40)
def channel_padding(node: ir.Node, add: Form) -> ir.Value | None:
    conv = plain_convolution(node)
    if conv is None or conv.weight.shape[1] not in _AWKWARD:
        return None
    data, weight = pad_channels(add, conv.data, conv.weight, 4)
    return add("Conv", data, weight, *node.inputs[2:], pads=conv.pads, strides=conv.strides)
