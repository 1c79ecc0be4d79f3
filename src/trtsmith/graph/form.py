"""What a rule writes its nodes with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
import onnx_ir as ir

from trtsmith.graph.describe import bodies
from trtsmith.graph.edit import WIDE, Editor

_LARGEST_SETTING = 64  # Elements. Inference reads constants of this size, which may be shapes.


@dataclass(frozen=True)
class Form:
    """Inserts nodes ahead of `node`. Their values get the types and shapes that ONNX can infer."""

    node: ir.Node
    editor: Editor
    opset: int
    largest: Callable[[ir.Value], tuple[int, ...] | None] = lambda _: None
    """Gives the shape at the range's maximum of a value that the graph had before, if known."""
    notes: list[str] = field(default_factory=list)
    """Sentences that the user must read. A rule appends to them."""
    is_wide: bool = False

    @property
    def wide(self) -> "Form":
        """The same form, for nodes that stay FP32 in every precision, as positions must."""
        return replace(self, is_wide=True)

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Insert a node with one output. Arrays become initializers, and Python integers INT64."""
        return self.several(1, op, *inputs, **attributes)[0]

    def several(self, count: int, op: str, *inputs: Any, **attributes: Any) -> Sequence[ir.Value]:
        """Insert a node with `count` outputs."""
        added = self.editor.before(self.node, op, *inputs, **attributes).producer()
        assert added is not None
        if self.is_wide:
            added.name = self.editor.name(f"{self.node.name}{WIDE}{op}")
        added.resize_outputs(count)
        for value in added.outputs[1:]:
            value.name = self.editor.name(f"{added.name}_output")
        infer(added, self.opset)
        return added.outputs

    def at(self, other: ir.Node) -> "Form":
        """Return the form of another node, for a rule that replaces several."""
        return replace(self, node=other)

    def replace(self, results: ir.Value | Sequence[ir.Value | None]) -> bool:
        """Let these take over the node's outputs. Do nothing if one that is read would be left."""
        given = dict(enumerate([results] if isinstance(results, ir.Value) else results))
        read = {i: v for i, v in enumerate(self.node.outputs) if v.uses() or v.is_graph_output()}
        if any(given.get(index) is None for index in read):
            return False
        for index, old in read.items():
            new = self("Identity", given[index])  # The result may have a name that must stay.
            new.type = old.type or new.type
            new.shape = new.shape if old.shape is None else old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            old.name, new.name = new.name, old.name
        return True


def infer(node: ir.Node, opset: int) -> None:
    """Fill in the types and shapes that a standard node's outputs lack, where ONNX can tell."""
    taken = [value for value in node.inputs if value is not None]
    if node.domain or bodies(node) or any(value.type is None for value in taken):
        return
    if all(value.type is not None and value.shape is not None for value in node.outputs):
        return
    small = {str(v.name): v.const_value for v in taken if v.const_value is not None}
    try:  # An older onnx infers nothing for LessOrEqual and GreaterOrEqual themselves.
        found = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type.removesuffix("OrEqual"), opset),
            ir.serde.serialize_node(node),
            {str(value.name): type_of(value) for value in taken},
            {
                n: ir.serde.serialize_tensor(t)
                for n, t in small.items()
                if t.size <= _LARGEST_SETTING
            },
        )
    except (
        onnx.defs.SchemaError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
    ):
        return
    for value in node.outputs:
        if (described := found.get(str(value.name))) is not None:
            value.type = value.type or ir.serde.deserialize_type_proto_for_type(described)
            if value.shape is None:
                value.shape = ir.serde.deserialize_type_proto_for_shape(described)


def type_of(value: ir.Value | None) -> onnx.TypeProto:
    described = onnx.TypeProto()
    if value is not None and value.type is not None:
        ir.serde.serialize_type_into(described, value.type)
        if value.shape is not None:
            ir.serde.serialize_shape_into(described, value.shape)
    return described
