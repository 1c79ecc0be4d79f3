"""TensorRT-RTX 1.7.1 cannot build an FP32 recurrent node that reads a widened 16-bit tensor.

Any arithmetic between the cast and the node prevents that, and `Max(x, x)` changes no value.
"""

import onnx_ir as ir

from trtsmith.graph.describe import MOVERS
from trtsmith.graph.edit import Editor
from trtsmith.graph.rounding import NARROW


def with_casts_held_off(source: ir.Model) -> ir.Model:
    if not any(map(_reads_widened, source.graph.all_nodes())):
        return source
    editor = Editor(model := source.clone())
    for node in list(filter(_reads_widened, model.graph.all_nodes())):
        node.replace_input_with(0, editor.before(node, "Max", node.inputs[0], node.inputs[0]))
    return model


def _reads_widened(node: ir.Node) -> bool:
    if node.op_type not in ("GRU", "LSTM", "RNN"):
        return False
    value = node.inputs[0]
    if value is None or value.dtype != ir.DataType.FLOAT:
        return False
    while value and (maker := value.producer()) and maker.op_type in MOVERS | {"Cast"}:
        value = maker.inputs[0]
    return value is not None and value.dtype in NARROW
