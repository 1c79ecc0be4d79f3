"""A feature map becomes tokens, and tokens a map, by way of a map with its channels last.

Convolutions leave their results so, and then nothing is copied. The usual spelling has the pixels
last in between, and TensorRT-RTX stores that.
"""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import is_a
from trtsmith.passes.rewrites.convolution import fixed_sizes


@rewrite(order=52, by_layer=False)
def token_maps(node: ir.Node, add: Form) -> ir.Value | None:
    between = next(iter(node.inputs), None)
    if not (between and (first := between.producer()) and first.inputs):
        return None
    data = first.inputs[0]
    if is_a(first, "Reshape") and _swaps(node) and (sizes := _map_sizes(data, between)):
        last = add("Transpose", data, perm=[0, 2, 3, 1])
        return add("Reshape", last, [0, sizes[1] * sizes[2], sizes[0]])
    if _swaps(first) and is_a(node, "Reshape") and (sizes := _map_sizes(node.outputs[0], between)):
        return add("Transpose", add("Reshape", data, [0, *sizes[1:], sizes[0]]), perm=[0, 3, 1, 2])
    return None


def _swaps(node: ir.Node) -> bool:
    return node.op_type == "Transpose" and [*node.attributes.get_ints("perm", [])] == [0, 2, 1]


def _map_sizes(whole: ir.Value | None, flat: ir.Value) -> tuple[int, ...]:
    """Return a map's channels, height and width, if `flat` is that map with its pixels in line."""
    sizes = fixed_sizes(whole) or ()
    return sizes if len(sizes) == 3 and fixed_sizes(flat) == (sizes[0], sizes[1] * sizes[2]) else ()
