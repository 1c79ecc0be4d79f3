"""A GroupNorm with one group, as in PoolFormer, starts from the sums over each pixel's channels.

TensorRT-RTX has no fused kernel for it, and would move the channels first, and later back.
"""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.normalisation import group_norm_ending_at, moments, pooled
from trtsmith.passes.rewrites.summing import SUMMED, in_fp32


@rewrite(order=48)
def one_group(node: ir.Node, add: Form) -> ir.Value | None:
    norm = group_norm_ending_at(node)
    if norm is None or norm.groups > 1 or (dtype := norm.data.dtype) not in SUMMED:
        return None
    # With one Cast for both readers, the first kernel would store the whole map in FP32.
    negated = in_fp32(add, add("Neg", norm.data))
    means, variances = (
        add("Reshape", each, [0, 1, -1, 1]) for each in moments(node, add, negated, 1)
    )
    centre, deviation = pooled(node, add, means, variances, norm.epsilon)
    gain = add("Div", norm.scale.astype(np.float32), deviation)
    scaled = add("Mul", add("Add", in_fp32(add, norm.data), centre), gain)
    return add("Cast", add("Add", scaled, norm.shift.astype(np.float32)), to=int(dtype))
