"""A 3x3 convolution after nearest-neighbour doubling runs before it, with 4/9 of the arithmetic.

In a doubled image any 3x3 window covers only 2x2 distinct pixels. So each of the four output
phases is a 2x2 convolution of the small image, with the taps that share a pixel summed.
"""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.convolution import fixed_sizes, plain_convolution

# By phase, which of the three taps fall on the first and on the second pixel.
_MERGE = np.array([[[1, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, 1, 1]]], np.float64)
_REPEATING = {
    ("asymmetric", "floor"),
    ("half_pixel", "round_prefer_floor"),
    ("half_pixel", "round_prefer_ceil"),
}


@rewrite(order=80)
def upsampled_convolution(node: ir.Node, add: Form) -> ir.Value | None:
    conv = plain_convolution(node)
    if conv is None or conv.weight.shape[2:] != (3, 3) or {*conv.strides, *conv.pads} != {1}:
        return None
    resize = conv.data.producer()
    if resize is None or len(conv.data.uses()) > 1 or not _doubles(resize):
        return None
    merged = np.einsum(
        "aiy,bjx,fcyx->abfcij", _MERGE, _MERGE, conv.weight.astype(np.float64), optimize=True
    )
    weight = merged.reshape(-1, conv.weight.shape[1], 2, 2).astype(conv.weight.dtype)
    bias = conv.tiled_bias(4)
    phases = add("Conv", resize.inputs[0], weight, *bias, pads=[1] * 4)
    framed = add("DepthToSpace", phases, blocksize=2, mode="DCR")
    return add("Slice", framed, [1, 1], [-1, -1], [2, 3])


def _doubles(node: ir.Node) -> bool:
    attributes = node.attributes
    if node.op_type != "Resize" or attributes.get_string("mode", "nearest") != "nearest":
        return False
    sampling = (
        attributes.get_string("coordinate_transformation_mode", "half_pixel"),
        attributes.get_string("nearest_mode", "round_prefer_floor"),
    )
    if sampling not in _REPEATING or "axes" in attributes:
        return False
    scales = constant((*node.inputs, None, None)[2])
    if scales is not None and scales.size:
        return scales.tolist() == [1, 1, 2, 2]
    small, large = fixed_sizes(node.inputs[0]), fixed_sizes(node.outputs[0])
    return small is not None and large == (small[0], 2 * small[1], 2 * small[2])
