"""What is done to each value of a row of sums is done while they are still a column.

TensorRT-RTX fuses nothing into a sum's kernel across a Reshape. Each of the next kernel's sums
would repeat that work.
"""

import math

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import is_a

_BY_VALUE = {"Add", "Cast", "Div", "Erf", "Gelu", "Mul", "Relu", "Sigmoid", "Sub", "Tanh"}


@rewrite(order=195, by_layer=False)
def column_results(node: ir.Node, add: Form) -> ir.Value | None:
    shape = node.outputs[0].shape
    if node.op_type not in _BY_VALUE or not (shape and shape.is_static()):
        return None
    if math.prod(sizes := shape.numpy()) != sizes[-1] or not any(map(_was_a_column, node.inputs)):
        return None
    columns = [_was_a_column(each) or add("Reshape", each, [-1, 1]) for each in node.inputs]
    return add("Reshape", add(node.op_type, *columns, **node.attributes), list(sizes))


def _was_a_column(value: ir.Value | None) -> ir.Value | None:
    if not (value and value.shape and is_a(reshape := value.producer(), "Reshape")):
        return None
    column, length = reshape.inputs[0], value.shape[-1]
    return column if length not in (0, 1) and column.shape == (length, 1) else None
