"""An Expand goes, if its reader would broadcast that operand anyway, as in `F.normalize`.

TensorRT-RTX's kernel reads one value at a time wherever it has an Expand in it.
"""

import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import is_a


@rewrite(order=11, by_layer=False)
def idle_broadcast(node: ir.Node, add: Form) -> bool:
    for index in (0, 1) if node.op_type in ("Add", "Div", "Mul", "Sub") else ():
        operand, other = node.inputs[index], node.inputs[1 - index]
        expand = operand.producer() if operand else None
        if other and is_a(expand, "Expand") and _is_shape_of(expand.inputs[1], other):
            node.replace_input_with(index, expand.inputs[0])
            return True
    return False


def _is_shape_of(sizes: ir.Value, value: ir.Value) -> bool:
    if (fixed := constant(sizes)) is not None:
        return value.shape is not None and list(value.shape) == fixed.tolist()
    reader = sizes.producer()
    if (
        not is_a(reader, "Shape")
        or reader.attributes.get_int("start", 0)
        or "end" in reader.attributes
    ):
        return False
    return _uncast(reader.inputs[0]) is _uncast(value)


def _uncast(value: ir.Value) -> ir.Value:
    return maker.inputs[0] if is_a(maker := value.producer(), "Cast") else value
