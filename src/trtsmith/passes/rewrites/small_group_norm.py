"""A GroupNorm of a small tensor is spelled out: sums in FP32, then centred, scaled and shifted.

TensorRT-RTX's fused kernel has a fixed cost that small tensors do not repay.
"""

import math

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.normalisation import group_norm_ending_at, moments, pooled

_MOST_ELEMENTS = 1_500_000
_PARTS = 16  # Each group is summed in this many parts, to occupy more of the GPU.


@rewrite(order=50)
def small_group_norm(node: ir.Node, add: Form) -> ir.Value | None:
    norm = group_norm_ending_at(node)
    if norm is None or norm.data.shape is None or norm.data.dtype is None:
        return None
    batch, elements = norm.data.shape[0], math.prod(norm.sizes)
    if not isinstance(batch, int) or batch * elements > _MOST_ELEMENTS:
        return None
    if elements % (norm.groups * _PARTS):
        return None
    data = add("Cast", norm.data, to=int(ir.DataType.FLOAT))
    parts = add("Reshape", data, [batch, norm.groups, _PARTS, -1])
    centre, deviation = pooled(node, add, *moments(node, add, parts, 3), norm.epsilon)
    scale = norm.scale.astype(np.float32).reshape(norm.groups, -1, 1)
    middle = add("Expand", centre, [1, 1, scale.shape[1], 1])
    middle, gain = (
        add("Reshape", each, [batch, -1, 1, 1]) for each in (middle, add("Div", scale, deviation))
    )
    scaled = add("Mul", add("Sub", data, middle), gain)
    return add("Cast", add("Add", scaled, norm.shift.astype(np.float32)), to=int(norm.data.dtype))
