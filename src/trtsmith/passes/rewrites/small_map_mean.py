"""The mean of a small feature map is taken with the channels last, as convolutions leave them.

That spares a transposing kernel. Over a large map, such a mean is the slower one.
"""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.normalisation import SMALL_MAP, averaged_map, mean_along


@rewrite(order=130, by_layer=False)
def small_map_mean(node: ir.Node, add: Form) -> ir.Value | None:
    if not (found := averaged_map(node)) or not 1 < found.pixels <= SMALL_MAP:
        return None
    last = add("Transpose", found.data, perm=[0, 2, 3, 1])
    pixels = add("Reshape", last, [0, found.pixels, found.channels])
    return add("Reshape", mean_along(node, add, pixels, 1, keepdims=1), [0, *found.kept])
