"""A strided convolution on few channels becomes SpaceToDepth and a convolution of stride 1.

Tensor cores want their channels in eights, so a stem on 3 channels wastes most of their work.
Moving each block of pixels into the channels gives them full rows, and a smaller kernel.
"""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.edit import Add
from trtsmith.graph.rewrites.convolution import fixed_sizes, pad_channels, plain_convolution

_FEW_CHANNELS = 6
_LEAST_KERNEL = 4  # A 3x3 stem gains less than the shuffle costs.


def rewrite(node: ir.Node, add: Add) -> ir.Value | None:
    conv = plain_convolution(node)
    if conv is None or (sizes := fixed_sizes(conv.data)) is None:
        return None
    filters, channels, *kernel = conv.weight.shape
    block = conv.strides[0]
    if channels > _FEW_CHANNELS or block < 2 or conv.strides[1] != block or min(kernel) < block:
        return None
    if max(kernel) < _LEAST_KERNEL or any(size % block for size in sizes[1:]):
        return None
    zeros, before, after = [(0, 0), (0, 0)], [], []
    for size, taps, lead, trail in zip(
        sizes[1:], kernel, conv.pads[:2], conv.pads[2:], strict=True
    ):
        shift = -lead % block  # Zero taps in front bring the kernel onto the grid of blocks.
        blocks = -(-(shift + taps) // block)
        outputs = (size + lead + trail - taps) // block + 1
        zeros.append((shift, blocks * block - shift - taps))
        before.append((lead + shift) // block)
        after.append(outputs + blocks - 1 - size // block - before[-1])
    if min(after) < 0:
        return None
    weight = np.pad(conv.weight, zeros)
    height, width = (size // block for size in weight.shape[2:])
    weight = weight.reshape(filters, channels, height, block, width, block)
    weight = weight.transpose(0, 3, 5, 1, 2, 4).reshape(filters, -1, height, width)
    data = add("SpaceToDepth", conv.data, blocksize=block)
    data, weight = pad_channels(add, data, weight, 8)
    return add("Conv", data, weight, *node.inputs[2:], pads=before + after)
