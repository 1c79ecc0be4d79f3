"""A 16-bit matrix product with a tanh GELU behind it becomes a 1x1 convolution.

TensorRT-RTX has that GELU as one step of a convolution's kernel. In a product's kernel it takes
nine, which can cost more than the product does.
"""

import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form
from trtsmith.graph.rounding import NARROW
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import gelu_steps, repeated, with_bias


@rewrite(order=150, by_layer=False, hides_products=True)
def gelu_convolution(node: ir.Node, add: Form) -> bool:
    if node.op_type != "MatMul" or (result := node.outputs[0]).dtype not in NARROW:
        return False
    data, weight = node.inputs[0], constant(node.inputs[1])
    if weight is None or weight.ndim != 2 or any(size % 8 for size in weight.shape):
        return False
    if not (data and data.shape and len(data.shape) in (3, 4)) or set(data.shape[1:-1]) == {1}:
        return False
    result, bias = with_bias(result, weight.shape[1])
    if not (steps := gelu_steps(result)):
        return False
    is_map = len(data.shape) == 4  # Else it gets a height, as RTX would copy around a 1-D layer.
    pixels = add("Transpose", data if is_map else add("Unsqueeze", data, [1]), perm=[0, 3, 1, 2])
    mixed = add("Conv", pixels, weight.T[..., None, None], *bias)
    add = add.at(steps[-1])  # Behind the constants that the steps read.
    last = add("Transpose", repeated(add, steps, {result: mixed}), perm=[0, 2, 3, 1])
    add.editor.replace(steps[-1], last if is_map else add("Squeeze", last, [1]))
    return True
