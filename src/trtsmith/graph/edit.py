"""Adding nodes and constants to a graph, under names that nothing else has."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import onnx_ir as ir

from trtsmith.graph.names import MARK

WIDE = f"{MARK}wide{MARK}"  # In the name of a node that no precision may narrow.
FRAMING, DECODING = "frames", "decode"  # Ahead of that, in the steps around a model.
Add = Callable[..., ir.Value]  # `Editor.before`, bound to one node.


class Editor:
    """Inserts into one model. New nodes are named after the node that they serve."""

    def __init__(self, model: ir.Model) -> None:
        self._names: dict[str | None, int] = {}
        for graph in model.graphs():
            values = [*graph.inputs, *graph.initializers.values()]
            values += [value for node in graph for value in node.outputs]
            self._names.update({item.name: 0 for item in (*values, *graph)})

    def name(self, wish: str) -> str:
        name = wish
        while name in self._names:
            self._names[wish] += 1
            name = f"{wish}_{self._names[wish]}"
        self._names[name] = 0
        return name

    def constant(self, user: ir.Node, array: Any, name: str | None = None) -> ir.Value:
        """Add an initializer to the graph of `user`. Python integers become INT64."""
        assert user.graph is not None
        array = array if isinstance(array, np.ndarray | np.generic) else np.array(array, np.int64)
        tensor = ir.tensor(np.asarray(array, order="C"))
        tensor.name = self.name(name or f"{user.name}/constant")
        value = ir.val(tensor.name, tensor.dtype, array.shape, const_value=tensor)
        user.graph.register_initializer(value)
        return value

    def before(self, user: ir.Node, op: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Insert a node with one output ahead of `user`. Arrays become initializers."""
        values = [
            item if item is None or isinstance(item, ir.Value) else self.constant(user, item)
            for item in inputs
        ]
        user.prepend(node := self._node(f"{user.name}{MARK}{op}", op, values, attributes))
        return node.outputs[0]

    def cast_before(self, user: ir.Node, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        user.prepend(node := self._cast(value, dtype))
        return node.outputs[0]

    def cast_last(self, graph: ir.Graph, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        graph.append(node := self._cast(value, dtype))
        return node.outputs[0]

    def bind_as(self, graph: ir.Graph, names: Collection[str | None], dtype: ir.DataType) -> None:
        """Give these inputs and outputs another type, with a cast to or from the one inside."""
        for value in graph.inputs:
            if value.name in names and value.dtype is not None:
                readers, inside, value.type = value.uses(), value.dtype, ir.TensorType(dtype)
                cast = self.cast_before(graph[0], value, inside)
                for node, index in readers:
                    node.replace_input_with(index, cast)
        for index, value in enumerate(graph.outputs):
            if value.name in names:
                graph.outputs[index] = cast = self.cast_last(graph, value, dtype)
                value.name, cast.name = cast.name, value.name

    def _cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Node:
        owner = value.producer() or value
        node = self._node(f"{owner.name}{MARK}Cast", "Cast", [value], {"to": int(dtype)})
        node.outputs[0].dtype, node.outputs[0].shape = dtype, value.shape
        return node

    def _node(self, name: str, op: str, inputs: list, attributes: dict[str, Any]) -> ir.Node:
        node = ir.node(op, inputs, attributes, name=self.name(name))
        node.outputs[0].name = self.name(f"{node.name}_output")
        return node

    def replace(self, node: ir.Node, result: ir.Value) -> None:
        """Let `result` take over the readers, name and type of the node's first output."""
        old = node.outputs[0]
        result.type, result.shape = old.type, old.shape
        old.replace_all_uses_with(result, replace_graph_outputs=True)
        old.name, result.name = result.name, old.name

    def produce_as(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """Retype a node's output, and give its readers a cast back that takes over its name."""
        node = value.producer()
        assert node is not None and value.dtype is not None
        original = value.dtype
        restored = ir.val(value.name, original, value.shape)
        value.replace_all_uses_with(restored, replace_graph_outputs=True)
        value.name = self.name(f"{value.name}/{dtype.name.lower()}")
        value.type = ir.TensorType(dtype)
        name = self.name(f"{node.name}{MARK}Cast")
        node.append(ir.node("Cast", [value], {"to": int(original)}, outputs=[restored], name=name))
        return restored
