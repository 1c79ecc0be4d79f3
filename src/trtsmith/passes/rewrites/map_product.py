"""A product that widens tokens for a convolution, as in SegFormer, becomes a 1x1 convolution.

TensorRT-RTX copies tokens to make a feature map of them. The narrow ones cost less.
"""

import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import is_a, sole_reader, with_bias
from trtsmith.passes.rewrites.convolution import fixed_sizes


@rewrite(order=146, by_layer=False, hides_products=True)
def map_product(node: ir.Node, add: Form) -> bool:
    """It takes the spelling that `token-maps` leaves."""
    if node.op_type != "MatMul" or (weight := constant(node.inputs[1])) is None:
        return False
    if weight.ndim != 2 or weight.shape[1] < 2 * weight.shape[0] or weight.shape[0] % 8:
        return False
    tokens, bias = with_bias(node.outputs[0], weight.shape[1])
    reshape = sole_reader(tokens, "Reshape")
    if not (reshape and (turn := sole_reader(reshape.outputs[0], "Transpose"))):
        return False
    sizes, order = fixed_sizes(reshape.outputs[0]) or (), turn.attributes.get_ints("perm", [])
    if list(order) != [0, 3, 1, 2] or not any(is_a(each, "Conv") for each in turn.successors()):
        return False
    if turn.graph is not node.graph:
        return False
    if not sizes or fixed_sizes(tokens) != (sizes[0] * sizes[1], sizes[2]):
        return False
    narrow = add("Reshape", node.inputs[0], [0, *sizes[:2], weight.shape[0]])
    pixels = add("Transpose", narrow, perm=order)
    add.editor.replace(turn, add("Conv", pixels, weight.T[..., None, None], *bias))
    return True
