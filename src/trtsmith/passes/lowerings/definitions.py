"""An operator as ONNX's standard defines it, by a function of simpler ones."""

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from trtsmith.graph.describe import bodies
from trtsmith.graph.form import Form, infer, type_of
from trtsmith.graph.names import MARK
from trtsmith.passes.lowerings import lowering


@lowering(opset=0)
def definitions(node: ir.Node, add: Form) -> Sequence[ir.Value | None] | None:
    assert node.graph is not None
    if node.domain or not onnx.defs.has(node.op_type, add.opset):
        return None
    schema = onnx.defs.get_schema(node.op_type, add.opset)
    if (function := _function(node, schema, add.opset)) is None:
        return None
    made = {name for step in function.node for name in step.output}
    places = [index for index, name in enumerate(function.output) if name in made]
    function.output[:] = [function.output[index] for index in places]  # Some may be left out.
    body = ir.serde.deserialize_function(function)
    results: dict[int, ir.Value] = dict(zip(places, body.outputs, strict=True))
    body.outputs.clear()
    for formal, given in zip(body.inputs, (*node.inputs, *[None] * len(body.inputs)), strict=False):
        for reader, index in formal.uses():
            reader.replace_input_with(index, given)
    for step in body.all_nodes():
        _adopt(step, node, schema, add)
    for step in list(body):
        body.remove(step)
        node.graph.insert_before(node, step)
        infer(step, add.opset)
    return [results.get(index) for index in range(len(node.outputs))]


def _function(node: ir.Node, schema: Any, opset: int) -> onnx.FunctionProto | None:
    if known := [v for v in schema.context_dependent_function_opset_versions if v <= opset]:
        text = schema.get_context_dependent_function_with_opset_version(
            max(known),
            ir.serde.serialize_node(node).SerializeToString(),
            [type_of(value).SerializeToString() for value in node.inputs],
        )
    elif known := [version for version in schema.function_opset_versions if version <= opset]:
        text = schema.get_function_with_opset_version(max(known))
    else:
        return None
    function = onnx.FunctionProto.FromString(text)
    return function if function.node else None


def _adopt(step: ir.Node, node: ir.Node, schema: Any, add: Form) -> None:
    """Name a step after the node, and give it the node's attributes or their defaults."""
    step.name = add.editor.name(f"{node.name}{MARK}{step.op_type}")
    for value in (*step.outputs, *(value for body in bodies(step) for value in body.inputs)):
        value.name = value.name and add.editor.name(f"{step.name}_output")
    for name, attribute in list(step.attributes.items()):
        if wanted := attribute.ref_attr_name:
            del step.attributes[name]
            default = schema.attributes[wanted].default_value
            if wanted in node.attributes or default.name:
                given = node.attributes.get(wanted) or ir.serde.deserialize_attribute(default)
                step.attributes[name] = ir.Attr(name, given.type, given.value)
