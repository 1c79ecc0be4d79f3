"""Other ways to spell a node. Each function edits one, and returns whether it applied."""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from trtsmith.graph.describe import bodies
from trtsmith.graph.edit import Editor
from trtsmith.miscompiles.convolutions import padded_apart
from trtsmith.tensorrt.layers import MARK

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
    if (body := _definition(node)) is None:
        return False
    values = dict(zip(body.inputs, node.inputs, strict=False))
    for step in body:
        attributes = [_resolved(attribute, node) for attribute in step.attributes.values()]
        name = editor.name(f"{node.name}{MARK}{step.op_type}")
        inputs = [values.get(value) if value else None for value in step.inputs]
        copy = ir.Node(
            "",
            step.op_type,
            inputs,
            filter(None, attributes),
            name=name,
            num_outputs=len(step.outputs),
        )
        for theirs, ours in zip(step.outputs, copy.outputs, strict=True):
            ours.name, values[theirs] = editor.name(f"{name}_output"), ours
        node.graph.insert_before(node, copy)
    for old, result in zip((v for v in node.outputs if v.name), body.outputs, strict=True):
        if (new := values[result]) is not None:
            new.type, new.shape = old.type, old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            old.name, new.name = new.name, old.name
    return True


def _definition(node: ir.Node) -> ir.Function | None:
    """Return the node's function in ONNX's standard, if it has one without control flow."""
    assert node.graph is not None
    opset = node.graph.opset_imports[""]
    schema: Any = onnx.defs.get_schema(node.op_type, opset)
    if known := [v for v in schema.context_dependent_function_opset_versions if v <= opset]:
        types = [onnx.TypeProto() for _ in node.inputs]
        for described, value in zip(types, node.inputs, strict=True):
            if value is not None and value.type is not None:
                ir.serde.serialize_type_into(described, value.type)
                if value.shape is not None:
                    ir.serde.serialize_shape_into(described, value.shape)
        text = schema.get_context_dependent_function_with_opset_version(
            max(known),
            ir.serde.serialize_node(node).SerializeToString(),
            [described.SerializeToString() for described in types],
        )
    elif known := [version for version in schema.function_opset_versions if version <= opset]:
        text = schema.get_function_with_opset_version(max(known))
    else:
        return None
    function = onnx.FunctionProto.FromString(text)
    wanted = [
        name for name, value in zip(function.output, node.outputs, strict=False) if value.name
    ]
    if not set(wanted) <= {name for step in function.node for name in step.output}:
        return None
    function.output[:] = wanted  # It computes only the optional outputs that the node has.
    body = ir.serde.deserialize_function(function)
    return body if len(body) and not any(map(bodies, body)) else None


def _resolved(attribute: ir.Attr, node: ir.Node) -> ir.Attr | None:
    """Give an attribute of a definition the value that the node has for it, or its default."""
    if not (wanted := attribute.ref_attr_name):
        return attribute
    assert node.graph is not None
    schema = onnx.defs.get_schema(node.op_type, node.graph.opset_imports[""])
    default = schema.attributes[wanted].default_value
    if wanted not in node.attributes and not default.name:
        return None
    given = node.attributes.get(wanted) or ir.serde.deserialize_attribute(default)
    return ir.Attr(attribute.name, given.type, given.value)


_FORMS = {
    "AveragePool": _pooling_cropped,
    "Conv": padded_apart,
    "MaxPool": _pooling_cropped,
    "SpaceToDepth": _space_to_depth_by_transpose,
    "Trilu": _triangle_by_mask,
}
