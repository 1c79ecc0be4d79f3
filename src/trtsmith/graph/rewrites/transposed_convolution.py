"""A transposed convolution whose kernel equals its stride becomes a 1x1 one and DepthToSpace.

Its windows do not overlap, so it is one matrix product for each pixel. TensorRT runs it as a
backward convolution, which is several times slower.
"""

import onnx_ir as ir

from trtsmith.graph.edit import Add
from trtsmith.graph.rewrites.convolution import plain_convolution


def rewrite(node: ir.Node, add: Add) -> ir.Value | None:
    conv = plain_convolution(node, "ConvTranspose")
    if conv is None or any(conv.pads):
        return None
    channels, _, block, width = conv.weight.shape
    if block < 2 or (width, *conv.strides) != (block, block, block):
        return None
    weight = conv.weight.transpose(2, 3, 1, 0).reshape(-1, channels, 1, 1)
    bias = conv.tiled_bias(block * block)
    packed = add("Conv", conv.data, weight, *bias)
    return add("DepthToSpace", packed, blocksize=block, mode="DCR")
