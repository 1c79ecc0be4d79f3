"""An Expand moves behind a scaling that broadcasts anyway, as in `F.normalize`, where it is idle.

TensorRT-RTX's kernel reads one value at a time wherever it has an Expand in it.
"""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import is_a
from trtsmith.passes.rewrites.convolution import fixed_sizes


@rewrite(order=162, by_layer=False)
def late_broadcast(node: ir.Node, add: Form) -> ir.Value | None:
    operands, whole = list(node.inputs), fixed_sizes(node.outputs[0])
    for index in (0, 1) if whole and node.op_type in ("Div", "Mul") else ():
        operand, other = operands[index], operands[1 - index]
        expand = operand.producer() if operand else None
        if is_a(expand, "Expand") and fixed_sizes(other) == whole:
            operands[index], sizes = expand.inputs
            return add("Expand", add(node.op_type, *operands), sizes)
    return None
