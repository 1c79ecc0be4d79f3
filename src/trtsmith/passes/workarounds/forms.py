"""Other ways to spell a node. Each function edits one, and returns whether it applied."""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.edit import Editor
from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import definitions
from trtsmith.passes.workarounds.convolutions import padded_apart

_WIDER = {
    ir.DataType.FLOAT16: ir.DataType.FLOAT,
    ir.DataType.BFLOAT16: ir.DataType.FLOAT,
    ir.DataType.INT8: ir.DataType.INT32,
    ir.DataType.UINT8: ir.DataType.INT32,
}
_TYPE_BOUND = {"Cast", "CastLike", "DequantizeLinear", "If", "Loop", "QuantizeLinear", "Scan"}


def widen(node: ir.Node, editor: Editor) -> bool:
    """Compute in 32 bits, between casts."""
    narrow = {v.dtype for v in node.inputs if v is not None and v.dtype in _WIDER}
    if node.op_type in _TYPE_BOUND or not any(value.dtype in narrow for value in node.outputs):
        return False
    for index, value in enumerate(node.inputs):
        if value is not None and value.dtype in _WIDER:
            node.replace_input_with(index, editor.cast_before(node, value, _WIDER[value.dtype]))
    for value in node.outputs:
        if value.dtype in narrow and value.name:
            editor.produce_as(value, _WIDER[value.dtype])
    return True


def spell_out(node: ir.Node, editor: Editor) -> bool:
    """Use simpler operators, by a rule here or else by ONNX's own definition of the node."""
    return _FORMS.get(node.op_type, _by_definition)(node, editor)


def _triangle_by_mask(node: ir.Node, editor: Editor) -> bool:
    data, offset = (*node.inputs, None)[:2]
    assert data is not None
    if data.dtype is None:
        return False

    def places(axis: int) -> ir.Value:
        size = editor.before(node, "Gather", editor.before(node, "Shape", data), axis)
        return editor.before(node, "Range", 0, size, 1)

    rows = editor.before(node, "Unsqueeze", places(-2), [1])
    diagonal = editor.before(node, "Sub", places(-1), rows)
    test = "GreaterOrEqual" if node.attributes.get_int("upper", 1) else "LessOrEqual"
    kept = editor.before(node, test, diagonal, 0 if offset is None else offset)
    editor.replace(node, editor.before(node, "Where", kept, data, np.zeros((), data.dtype.numpy())))
    return True


def _space_to_depth_by_transpose(node: ir.Node, editor: Editor) -> bool:
    data, block = node.inputs[0], node.attributes.get_int("blocksize", 1)
    sizes = editor.before(node, "Div", editor.before(node, "Shape", data), [1, 1, block, block])
    with_block = editor.before(node, "Concat", sizes, [block], axis=0)
    split = editor.before(node, "Gather", with_block, [0, 1, 2, 4, 3, 4])
    order = (
        [0, 1, 3, 5, 2, 4] if node.attributes.get_string("mode") == "CRD" else [0, 3, 5, 1, 2, 4]
    )
    moved = editor.before(
        node, "Transpose", editor.before(node, "Reshape", data, split), perm=order
    )
    joined = editor.before(node, "Mul", sizes, [1, block * block, 1, 1])
    editor.replace(node, editor.before(node, "Reshape", moved, joined))
    return True


def _pooling_cropped(node: ir.Node, editor: Editor) -> bool:
    """Leave out a last window that starts in the padding, which `ceil_mode` must not give."""
    if not node.attributes.get_int("ceil_mode", 0) or len(node.outputs) > 1:
        return False
    rank = len(node.attributes.get_ints("kernel_shape", ()))
    strides = np.array(node.attributes.get_ints("strides", [1] * rank), np.int64)
    before = np.array(node.attributes.get_ints("pads", [0] * rank)[:rank], np.int64)
    axes = np.arange(2, 2 + rank, dtype=np.int64)
    sizes = editor.before(node, "Gather", editor.before(node, "Shape", node.inputs[0]), axes)
    ends = editor.before(
        node, "Div", editor.before(node, "Add", sizes, before + strides - 1), strides
    )
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    pooled = editor.before(node, node.op_type, *node.inputs, **attributes)
    editor.replace(node, editor.before(node, "Slice", pooled, np.zeros_like(axes), ends, axes))
    return True


def _by_definition(node: ir.Node, editor: Editor) -> bool:
    assert node.graph is not None
    form = Form(node, editor, node.graph.opset_imports[""])
    return (results := definitions.lower(node, form)) is not None and form.replace(results)


_FORMS = {
    "AveragePool": _pooling_cropped,
    "Conv": padded_apart,
    "MaxPool": _pooling_cropped,
    "SpaceToDepth": _space_to_depth_by_transpose,
    "Trilu": _triangle_by_mask,
}
