"""A strided convolution on few channels becomes SpaceToDepth and a convolution of stride 1.

Tensor cores want their channels in eights, so a stem on 3 channels wastes most of their work.
Moving each block of pixels or voxels into the channels gives them full rows, and a smaller kernel.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.convolution import any_convolution, fixed_sizes, pad_channels

_FEW_CHANNELS = 6
_LEAST_KERNEL = 4  # A 3x3 stem gains less than the shuffle costs.


@rewrite(order=30)
def space_to_depth(node: ir.Node, add: Form) -> ir.Value | None:
    conv = any_convolution(node)
    if conv is None or not conv.is_dense or (sizes := fixed_sizes(conv.data)) is None:
        return None
    filters, channels, *kernel = conv.weight.shape
    rank, strides = len(kernel), conv.strides
    if channels > _FEW_CHANNELS or rank < 2 or strides[-1] < 2 or strides[-2] != strides[-1]:
        return None
    if max(kernel) < _LEAST_KERNEL:
        return None
    zeros, split, before, after = [(0, 0), (0, 0)], list[int](), [], []
    for size, taps, block, lead, trail in zip(
        sizes[1:], kernel, strides, conv.pads[:rank], conv.pads[rank:], strict=True
    ):
        shift = -lead % block  # Zero taps in front bring the kernel onto the grid of blocks.
        blocks = -(-(shift + taps) // block)
        outputs = (size + lead + trail - taps) // block + 1
        zeros.append((shift, blocks * block - shift - taps))
        split += blocks, block
        before.append((lead + shift) // block)
        after.append(outputs + blocks - 1 - size // block - before[-1])
        if taps < block or size % block or after[-1] < 0:
            return None
    weight = np.pad(conv.weight, zeros).reshape(filters, channels, *split)
    weight = weight.transpose(_blocks_first(rank)).reshape(filters, -1, *split[::2])
    data, weight = pad_channels(add, _in_blocks(add, conv.data, sizes, strides), weight, 8)
    return add("Conv", data, weight, *node.inputs[2:], pads=before + after)


def _blocks_first(rank: int) -> list[int]:
    """Order the axes as SpaceToDepth does, once each spatial one is split in two."""
    return [0, *range(3, 3 + 2 * rank, 2), 1, *range(2, 2 + 2 * rank, 2)]


def _in_blocks(add: Form, data: ir.Value, sizes: Sequence[int], strides: Sequence[int]) -> ir.Value:
    if len(strides) == 2:
        return add("SpaceToDepth", data, blocksize=strides[0])
    split = [n for size, step in zip(sizes[1:], strides, strict=True) for n in (size // step, step)]
    apart = add("Reshape", data, [0, sizes[0], *split])
    moved = add("Transpose", apart, perm=_blocks_first(len(strides)))
    return add("Reshape", moved, [0, sizes[0] * int(np.prod(strides)), *split[::2]])
