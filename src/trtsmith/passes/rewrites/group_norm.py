"""A GroupNorm with 3, 5, 6 or 7 channels a group has rows folded into its channels.

TensorRT-RTX has a fused kernel for the other sizes, and is ten times slower without it. Folding
makes the groups wider and the image smaller, and leaves the same values in each group.
"""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.normalisation import group_norm_ending_at

_FOLDS = {3: 4, 5: 2, 6: 2, 7: 2}


@rewrite(order=60)
def group_norm(node: ir.Node, add: Form) -> ir.Value | None:
    if (norm := group_norm_ending_at(node)) is None:
        return None
    channels, height, width = norm.sizes
    fold = _FOLDS.get(channels // norm.groups)
    if fold is None or height % fold:
        return None
    folded_shape = [0, channels * fold, height // fold, width]
    ones = np.ones(norm.groups, norm.scale.dtype)
    value = add("Reshape", norm.data, [0, channels, height // fold, fold, width])
    value = add("Transpose", value, perm=[0, 1, 3, 2, 4])
    value = add("Reshape", value, folded_shape)
    value = add("Reshape", value, [0, norm.groups, -1])
    value = add("InstanceNormalization", value, ones, ones - ones, epsilon=norm.epsilon)
    value = add("Reshape", value, folded_shape)
    value = add("Mul", value, norm.scale.repeat(fold, 0))
    value = add("Add", value, norm.shift.repeat(fold, 0))
    value = add("Reshape", value, [0, channels, fold, height // fold, width])
    value = add("Transpose", value, perm=[0, 1, 3, 2, 4])
    return add("Reshape", value, [0, *norm.sizes])
