"""Integer types that TensorRT cannot compute in are carried in wider ones, and still wrap around.

It binds UINT8, but lets only a Cast read or write it. It has no other unsigned type, and no INT16.
Types of fewer than 8 bits it has only inside Q/DQ.
"""

import functools
from typing import Any

import ml_dtypes
import onnx_ir as ir

from trtsmith.core.tensors import some_names
from trtsmith.graph.describe import QUANTISING
from trtsmith.graph.edit import Editor
from trtsmith.graph.passes import Context
from trtsmith.graph.shifts import shift_by_arithmetic
from trtsmith.passes.repairs import repair
from trtsmith.passes.repairs.retyping import bound_names, retype, values_of

_Type = ir.DataType
_CARRIERS = {
    _Type.UINT8: _Type.INT32,
    _Type.INT16: _Type.INT32,
    _Type.UINT16: _Type.INT32,
    _Type.UINT32: _Type.INT64,
    _Type.UINT64: _Type.INT64,
} | {dtype: _Type.INT32 for dtype in _Type if dtype.name in ("INT2", "UINT2", "INT4", "UINT4")}
_OVERFLOWING = {
    "Abs", "Add", "BitwiseNot", "Cast", "CastLike", "CumSum", "MatMul", "Mul", "Neg",
    "Pow", "ReduceProd", "ReduceSum", "ScatterElements", "ScatterND", "Sub",
}  # fmt: skip
_ON_BITS = {"BitCast", "DequantizePacked", "ImageDecoder", "Pack", "Unpack"}
_ON_FLOATS = {"MaxPool", "Resize"}  # These take small integers, but not their carriers.


@repair(order=70)
def integers(model: ir.Model, _: Context) -> str | None:
    for old, new in _CARRIERS.items():
        values = list(values_of(model, old))
        nodes = {node for v in values for node in (v.producer(), *v.consumers()) if node}
        inside = any(value.producer() and value.uses() for value in values)
        computed = old != _Type.UINT8 or inside or any(node.op_type != "Cast" for node in nodes)
        if values and computed and not any(_reads_the_bits(node) for node in nodes):
            return _carry(model, values, old, new)
    return None


def _reads_the_bits(node: ir.Node) -> bool:
    """Tell whether a carrier would change the node's meaning. Then it has to be lowered first."""
    return node.op_type in QUANTISING | _ON_BITS or node.domain == "com.microsoft"


def _carry(model: ir.Model, values: list[ir.Value], old: ir.DataType, new: ir.DataType) -> str:
    editor, bound = Editor(model), bound_names(set(values), model)
    retype(values, new)
    words = f"TensorRT cannot compute in {old.numpy()}, so {new.numpy()} is used"
    if old == _Type.UINT8:
        editor.bind_as(model.graph, bound, old)
    elif bound:
        words += f", also for {some_names(bound)}"
    values = [_without_shift(value, editor, old.bitwidth) for value in values]
    if old == _Type.UINT64:
        return f"{words}. That has less room: values must stay below 2^63."
    for value in values:
        if (node := value.producer()) and node.op_type in _OVERFLOWING:
            _wrap(node, editor, ml_dtypes.iinfo(old.numpy()), new.numpy().type)
        elif node and node.op_type in _ON_FLOATS and (read := node.inputs[0]):
            node.replace_input_with(0, editor.cast_before(node, read, _Type.FLOAT))
            editor.produce_as(value, _Type.FLOAT)
    return f"{words}."


def _without_shift(value: ir.Value, editor: Editor, bits: int) -> ir.Value:
    """Spell out a BitShift that gives the value, as ONNX long had none for the signed carriers."""
    node = value.producer()
    if node is None or node.op_type != "BitShift":
        return value
    (x, amount), direction = filter(None, node.inputs), node.attributes.get_string("direction", "")
    add = functools.partial(editor.before, node)
    editor.replace(node, result := shift_by_arithmetic(add, x, amount, direction, bits))
    return result


def _wrap(node: ir.Node, editor: Editor, limits: Any, number: type) -> None:
    """Wrap the node's result around with a floored Mod, whose result is never negative."""
    value = editor.before(node, node.op_type, *node.inputs, **node.attributes)
    if limits.min:
        value = editor.before(node, "Sub", value, number(limits.min))
    value = editor.before(node, "Mod", value, number(limits.max - limits.min + 1))
    if limits.min:
        value = editor.before(node, "Add", value, number(limits.min))
    editor.replace(node, value)
