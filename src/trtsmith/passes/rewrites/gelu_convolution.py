"""A 16-bit matrix product with a tanh GELU behind it becomes a 1x1 convolution.

TensorRT-RTX has that GELU as one step of a convolution's kernel. In a product's kernel it takes
nine, which can cost more than the product does.
"""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form
from trtsmith.graph.rounding import NARROW
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import is_a, number

_STEPS = ("Add", "Mul", "Pow", "Tanh")


@rewrite(order=150, by_layer=False)
def gelu_convolution(node: ir.Node, add: Form) -> bool:
    if node.op_type != "MatMul" or (result := node.outputs[0]).dtype not in NARROW:
        return False
    data, weight = node.inputs[0], constant(node.inputs[1])
    if weight is None or weight.ndim != 2 or any(size % 8 for size in weight.shape):
        return False
    if not (data and data.shape and len(data.shape) in (3, 4)) or set(data.shape[1:-1]) == {1}:
        return False
    result, bias = _with_bias(result, weight.shape[1])
    if not (steps := _gelu_of(result)) or any(each.graph is not node.graph for each in steps):
        return False
    is_map = len(data.shape) == 4  # Else it gets a height, as RTX would copy around a 1-D layer.
    pixels = add("Transpose", data if is_map else add("Unsqueeze", data, [1]), perm=[0, 3, 1, 2])
    made = {result: add("Conv", pixels, weight.T[..., None, None], *bias)}
    add = add.at(steps[-1])  # Behind the constants that the steps read.
    for step in steps:
        inputs = (made.get(each, each) for each in step.inputs if each)
        made[step.outputs[0]] = last = add(step.op_type, *inputs, **step.attributes)
    last = add("Transpose", last, perm=[0, 2, 3, 1])
    add.editor.replace(steps[-1], last if is_map else add("Squeeze", last, [1]))
    return True


def _with_bias(product: ir.Value, width: int) -> tuple[ir.Value, list[np.ndarray]]:
    if len(product.uses()) == 1 and not product.is_graph_output():
        ((reader, index),) = product.uses()
        bias = constant(reader.inputs[1 - index]) if is_a(reader, "Add") else None
        if bias is not None and bias.shape == (width,):
            return reader.outputs[0], [bias]
    return product, []


def _gelu_of(value: ir.Value) -> list[ir.Node]:
    """List the steps from it to the next layer, if they are one function of it with a tanh."""
    values, steps = [value], list[ir.Node]()
    for each in values:
        for node in each.consumers():
            is_own = not node.domain and all(
                v in values or number(v) is not None for v in node.inputs
            )
            is_gelu = node.op_type == "Gelu" and node.attributes.get_string("approximate") == "tanh"
            if (node.op_type in _STEPS or is_gelu) and is_own and node not in steps:
                steps.append(node)
                values.append(node.outputs[0])
    kinds = {each.op_type for each in steps}
    if "Gelu" not in kinds and not {"Add", "Mul", "Tanh"} <= kinds:
        return []
    is_closed = all(not v.is_graph_output() and {*v.consumers()} <= {*steps} for v in values[:-1])
    is_gate = any(is_a(each, "Mul") for each in values[-1].consumers())
    return steps if is_closed and not is_gate else []
