"""ArgMax and ArgMin of a vector are those of a matrix with one row."""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import lowering


@lowering("ArgMax", "ArgMin")
def arg_extreme(node: ir.Node, add: Form) -> ir.Value | None:
    x = node.inputs[0]
    if x is None or x.shape is None or len(x.shape) != 1:
        return None
    attributes = {name: each.value for name, each in node.attributes.items()} | {"axis": 1}
    return add("Squeeze", add(node.op_type, add("Unsqueeze", x, [0]), **attributes), [0])
