"""A 16-bit InstanceNorm is written as PyTorch exports a GroupNorm, with a group for each channel.

TensorRT-RTX has a kernel for that which reads the channels where convolutions leave them. For an
InstanceNorm it moves them first, and later back.
"""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant, sizes_of
from trtsmith.graph.form import Form
from trtsmith.graph.rounding import NARROW
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import is_a

_LEAST_CHANNELS, _MULTIPLE = 64, 16  # What that kernel takes.


@rewrite(order=62)
def instance_norm(node: ir.Node, add: Form) -> ir.Value | None:
    if node.op_type != "InstanceNormalization" or not (data := node.inputs[0]):
        return None
    (gain, shift), rank = map(constant, node.inputs[1:]), len(sizes_of(data))
    if gain is None or shift is None or data.dtype not in NARROW or rank < 3:
        return None
    if (channels := len(gain)) < _LEAST_CHANNELS or channels % _MULTIPLE or _holds_groups(data):
        return None
    image = add("Unsqueeze", data, [3]) if rank == 3 else data
    ones, column = np.ones_like(gain), (channels, *[1] * max(2, rank - 2))
    groups = add("Reshape", image, [0, channels, -1])
    normed = add("InstanceNormalization", groups, ones, ones - ones, **node.attributes)
    normed = add("Reshape", normed, add("Shape", image))
    normed = add("Add", add("Mul", normed, gain.reshape(column)), shift.reshape(column))
    return add("Squeeze", normed, [3]) if rank == 3 else normed


def _holds_groups(data: ir.Value) -> bool:
    """Then its norm is a GroupNorm's own."""
    if not is_a(maker := data.producer(), "Reshape") or len(sizes := sizes_of(data)) != 3:
        return False
    return len(before := sizes_of(maker.inputs[0])) != 3 or before[1] != sizes[1]
