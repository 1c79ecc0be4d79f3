"""Keeps ONNX Runtime's integer products exact on every CPU.

Without VNNI, its x86 kernels for UINT8 data and INT8 weights saturate in 16 bits. Those for UINT8
weights do not, and moving weights and zero point by 128 changes nothing else.
"""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.edit import Editor
from trtsmith.graph.tidy import drop_unused

_PLACES = {  # Among the inputs: the data's zero point, the weights, and their zero point.
    "DynamicQuantizeMatMul": (None, 1, 3),
    "MatMulInteger": (2, 1, 3),
    "MatMulIntegerToFloat": (4, 1, 5),
    "QAttention": (6, 1, 7),
    "QGemm": (2, 3, 5),
    "QLinearConv": (2, 3, 5),
    "QLinearMatMul": (2, 3, 5),
}


def with_unsigned_weights(source: ir.Model) -> ir.Model:
    """Return a copy with such weights moved, or the model itself if it has none."""
    if not any(map(_may_saturate, source.graph.all_nodes())):
        return source
    model = source.clone()
    editor = Editor(model)
    for node in filter(_may_saturate, model.graph.all_nodes()):
        places = _PLACES[node.op_type][1:]
        node.resize_inputs(max(len(node.inputs), places[1] + 1))
        for place in places:
            signed = constant(node.inputs[place])
            moved = np.uint8(128) if signed is None else signed.view(np.uint8) ^ np.uint8(128)
            node.replace_input_with(place, editor.constant(node, moved))
    drop_unused(model)
    model.ir_version = max(model.ir_version, 4)  # Before 4, initializers had to be inputs.
    return model


def _may_saturate(node: ir.Node) -> bool:
    if node.op_type not in _PLACES or node.domain not in ("", "com.microsoft"):
        return False
    given = dict(enumerate(node.inputs))
    data_zero, weight, zero = (None if i is None else given.get(i) for i in _PLACES[node.op_type])
    stored = [value for value in (weight, zero) if value is not None]
    if not all(v.const_value is not None and not v.is_graph_input() for v in stored):
        return False
    typed = [v for v in (given[0], data_zero) if v is not None and v.dtype is not None]
    maker = data_zero.producer() if data_zero else None
    unsigned = (
        node.op_type == "DynamicQuantizeMatMul"
        or any(value.dtype == ir.DataType.UINT8 for value in typed)
        or (maker is not None and maker.op_type == "DynamicQuantizeLinear")
    )
    return unsigned and weight is not None and weight.dtype == ir.DataType.INT8
