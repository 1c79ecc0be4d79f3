"""A large kernel from or to a few channels runs on 4x4 blocks of pixels.

Between SpaceToDepth and DepthToSpace it has 16 times the channels and the filters, which fills the
tensor cores, and a far smaller kernel.
"""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.convolution import fixed_sizes, plain_convolution

_BLOCK, _FEW, _LEAST_KERNEL = 4, 4, 5


@rewrite(order=250, timed_only=True)
def blocked_convolution(node: ir.Node, add: Form) -> ir.Value | None:
    conv = plain_convolution(node)
    if conv is None or conv.strides != (1, 1) or (sizes := fixed_sizes(conv.data)) is None:
        return None
    filters, channels, height, width = conv.weight.shape
    sides, kernel, lead = np.array(sizes[1:]), np.array(conv.kernel), np.array(conv.pads[:2])
    outputs = sides + lead + conv.pads[2:] - kernel + 1
    if min(filters, channels) > _FEW or kernel.min() < _LEAST_KERNEL:
        return None
    shift = -lead % _BLOCK  # Zero taps in front bring the kernel onto the grid of blocks.
    blocks, before = -(-(shift + kernel + _BLOCK - 1) // _BLOCK), (lead + shift) // _BLOCK
    after = (outputs - sides) // _BLOCK + blocks - 1 - before
    if (sides % _BLOCK).any() or (outputs % _BLOCK).any() or after.min() < 0:
        return None
    spread = np.zeros((_BLOCK, _BLOCK, filters, channels, *(blocks * _BLOCK)), conv.weight.dtype)
    for row, column in np.ndindex(_BLOCK, _BLOCK):
        top, left = shift + np.array([row, column])
        spread[row, column, ..., top : top + height, left : left + width] = conv.weight
    weight = spread.reshape(-1, channels, blocks[0], _BLOCK, blocks[1], _BLOCK)
    weight = weight.transpose(0, 3, 5, 1, 2, 4).reshape(len(weight), -1, *blocks)
    data, bias = add("SpaceToDepth", conv.data, blocksize=_BLOCK), conv.tiled_bias(_BLOCK**2)
    packed = add("Conv", data, weight, *bias, pads=[*before.tolist(), *after.tolist()])
    return add("DepthToSpace", packed, blocksize=_BLOCK, mode="DCR")
