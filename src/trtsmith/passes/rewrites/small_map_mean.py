"""The mean of a small feature map is taken with the channels last, as convolutions leave them.

That spares a transposing kernel. Over a large map, such a mean is the slower one.
"""

import math

import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.convolution import fixed_sizes
from trtsmith.passes.rewrites.normalisation import mean_along

_MOST_PIXELS = 196


@rewrite(order=130, by_layer=False)
def small_map_mean(node: ir.Node, add: Form) -> ir.Value | None:
    if node.op_type not in ("GlobalAveragePool", "ReduceMean"):
        return None
    sizes, kept = fixed_sizes(node.inputs[0]), fixed_sizes(node.outputs[0])
    if sizes is None or kept is None or len(sizes) != 3:
        return None
    if not 1 < (pixels := math.prod(sizes[1:])) <= _MOST_PIXELS:
        return None
    if node.op_type == "ReduceMean":
        axes = (
            constant(node.inputs[1]) if len(node.inputs) > 1 else node.attributes.get_ints("axes")
        )
        if axes is None or {axis % 4 for axis in axes} != {2, 3}:
            return None
    last = add("Transpose", node.inputs[0], perm=[0, 2, 3, 1])
    mean = mean_along(node, add, add("Reshape", last, [0, pixels, sizes[0]]), 1, keepdims=1)
    return add("Reshape", mean, [0, *kept])
