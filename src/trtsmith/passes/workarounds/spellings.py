"""Other ways to spell a node."""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.graph.passes import NodeRule, Replacement
from trtsmith.passes.lowerings.definitions import definitions
from trtsmith.passes.workarounds import workaround
from trtsmith.passes.workarounds.convolutions import padded_apart

_WIDER = {
    ir.DataType.FLOAT16: ir.DataType.FLOAT,
    ir.DataType.BFLOAT16: ir.DataType.FLOAT,
    ir.DataType.INT8: ir.DataType.INT32,
    ir.DataType.UINT8: ir.DataType.INT32,
}
_TYPE_BOUND = {"Cast", "CastLike", "DequantizeLinear", "If", "Loop", "QuantizeLinear", "Scan"}


@workaround("32 bits are used for {}", order=30, costly=True)
def widen(node: ir.Node, add: Form) -> bool:
    """Compute in 32 bits, between casts."""
    narrow = {v.dtype for v in node.inputs if v is not None and v.dtype in _WIDER}
    if node.op_type in _TYPE_BOUND or not any(value.dtype in narrow for value in node.outputs):
        return False
    for index, value in enumerate(node.inputs):
        if value is not None and value.dtype in _WIDER:
            node.replace_input_with(index, add.editor.cast_before(node, value, _WIDER[value.dtype]))
    for value in node.outputs:
        if value.dtype in narrow and value.name:
            add.editor.produce_as(value, _WIDER[value.dtype])
    return True


@workaround("simpler operators stand in for {}", order=20)
def spell_out(node: ir.Node, add: Form) -> Replacement:
    """Use simpler operators, by a rule here or else by ONNX's own definition of the node."""
    return _FORMS[node.op_type](node, add) if node.op_type in _FORMS else bool(definitions.at(add))


def _triangle_by_mask(node: ir.Node, add: Form) -> Replacement:
    data, offset = (*node.inputs, None)[:2]
    assert data is not None
    if data.dtype is None:
        return False

    def places(axis: int) -> ir.Value:
        size = add("Gather", add("Shape", data), axis)
        return add("Range", 0, size, 1)

    rows = add("Unsqueeze", places(-2), [1])
    diagonal = add("Sub", places(-1), rows)
    test = "GreaterOrEqual" if node.attributes.get_int("upper", 1) else "LessOrEqual"
    kept = add(test, diagonal, 0 if offset is None else offset)
    return add("Where", kept, data, np.zeros((), data.dtype.numpy()))


def _space_to_depth_by_transpose(node: ir.Node, add: Form) -> Replacement:
    data, block = node.inputs[0], node.attributes.get_int("blocksize", 1)
    sizes = add("Div", add("Shape", data), [1, 1, block, block])
    with_block = add("Concat", sizes, [block], axis=0)
    split = add("Gather", with_block, [0, 1, 2, 4, 3, 4])
    order = (
        [0, 1, 3, 5, 2, 4] if node.attributes.get_string("mode") == "CRD" else [0, 3, 5, 1, 2, 4]
    )
    moved = add("Transpose", add("Reshape", data, split), perm=order)
    joined = add("Mul", sizes, [1, block * block, 1, 1])
    return add("Reshape", moved, joined)


def _pooling_cropped(node: ir.Node, add: Form) -> Replacement:
    """Leave out a last window that starts in the padding, which `ceil_mode` must not give."""
    if not node.attributes.get_int("ceil_mode", 0) or len(node.outputs) > 1:
        return False
    rank = len(node.attributes.get_ints("kernel_shape", ()))
    strides = np.array(node.attributes.get_ints("strides", [1] * rank), np.int64)
    before = np.array(node.attributes.get_ints("pads", [0] * rank)[:rank], np.int64)
    axes = np.arange(2, 2 + rank, dtype=np.int64)
    sizes = add("Gather", add("Shape", node.inputs[0]), axes)
    ends = add("Div", add("Add", sizes, before + strides - 1), strides)
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    pooled = add(node.op_type, *node.inputs, **attributes)
    return add("Slice", pooled, np.zeros_like(axes), ends, axes)


_FORMS: dict[str, NodeRule] = {
    "AveragePool": _pooling_cropped,
    "Conv": padded_apart,
    "MaxPool": _pooling_cropped,
    "SpaceToDepth": _space_to_depth_by_transpose,
    "Trilu": _triangle_by_mask,
}
