"""Q/DQ nodes made for another runtime, in the forms that have an exact twin in TensorRT's.

That is INT8 with a zero point of 0. Stored values that cannot be shifted into it, such as an INT32
bias, become floats. An activation must be UINT8 about 128, and is otherwise left to be lowered.
"""

import numpy as np
import onnx_ir as ir

from trtsmith.core.tensors import some_names
from trtsmith.graph.describe import constant
from trtsmith.graph.edit import Editor
from trtsmith.graph.passes import Context
from trtsmith.passes.repairs import repair

_Type = ir.DataType
_NATIVE = _Type.INT4, _Type.INT8
_RESHAPING = {"Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
# The operators whose result holds only values of their first input.
PASSING = _RESHAPING | {
    "DepthToSpace",
    "Expand",
    "Gather",
    "MaxPool",
    "Slice",
    "SpaceToDepth",
    "Tile",
}


def zero_point(node: ir.Node) -> ir.Value | None:
    return node.inputs[2] if len(node.inputs) > 2 else None


def is_foreign(node: ir.Node) -> bool:
    if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
        return False
    stored = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
    zero = constant(given := zero_point(node))
    if zero is not None and zero.any():
        return True
    whole = stored is not None and stored.dtype is not None and stored.dtype.is_integer()
    if stored and whole and (stored.dtype not in _NATIVE or (given and zero is None)):
        return True
    maker = stored.producer() if stored else None
    while maker and maker.op_type in PASSING and maker.inputs[0]:
        maker = maker.inputs[0].producer()
    return maker is not None and maker.op_type == "Cast"  # Its integers are computed, as floats.


@repair(order=30)
def foreign_quantisation(model: ir.Model, _: Context) -> str | None:
    editor, changed = Editor(model), []
    for node in filter(is_foreign, list(model.graph.all_nodes())):
        convert = _activation if node.op_type == "QuantizeLinear" else _stored
        if convert(node, editor):
            changed.append(node.name)
    if changed:
        return f"{some_names(changed)}: restated exactly, as symmetric INT8 or as floats."
    return None


def _stored(node: ir.Node, editor: Editor) -> bool:
    data, scale, zero = (constant(value) for value in (*node.inputs[:2], zero_point(node)))
    unknown = zero is None and zero_point(node) is not None
    blocked = node.attributes.get_int("block_size")
    if data is None or scale is None or unknown or blocked:
        return False
    along = [1] * data.ndim
    if scale.size > 1:
        along[node.attributes.get_int("axis", 1)] = -1
    centred = data.astype(np.int64) - (0 if zero is None else zero.astype(np.int64).reshape(along))
    if data.itemsize == 1 and (centred == centred.astype(np.int8)).all():
        node.replace_input_with(0, editor.constant(node, centred.astype(np.int8)))
        node.resize_inputs(2)
    else:
        floats = editor.constant(node, centred.astype(scale.dtype) * scale.reshape(along))
        editor.replace(node, editor.before(node, "Identity", floats))
    return True


def _activation(node: ir.Node, editor: Editor) -> bool:
    ends, pending = [node], [node.outputs[0]]
    for value in pending:
        if value.is_graph_output():
            return False
        for reader in value.consumers():
            if reader.op_type in _RESHAPING:
                pending += reader.outputs
            elif reader.op_type == "DequantizeLinear":
                ends.append(reader)
            else:
                return False
    zeros = [constant(zero_point(end)) for end in ends]
    if not all(z is not None and z.dtype == np.uint8 and (z == 128).all() for z in zeros):
        return False
    for end, zero in zip(ends, zeros, strict=True):
        end.replace_input_with(2, editor.constant(end, np.zeros_like(zero, np.int8)))
    node.attributes.pop("output_dtype", None)
    for value in pending:
        value.type = ir.TensorType(_Type.INT8)
    return True
