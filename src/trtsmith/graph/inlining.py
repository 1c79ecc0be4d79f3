"""Puts a function or a graph in the place of a node."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes import common

from trtsmith.errors import InputError
from trtsmith.graph.edit import Editor
from trtsmith.graph.names import MARK
from trtsmith.graph.tidy import raise_opset


@dataclass(frozen=True)
class OnnxFunction:
    body: ir.Function | ir.Graph
    helpers: Sequence[ir.Function] = ()  # The functions that it may call.

    @classmethod
    def of(cls, model: ir.Model, operator: str) -> "OnnxFunction":
        """Take the model's function of that name or, if it has none, its graph."""
        functions = list(model.functions.values())
        named = next((f for f in functions if f.name == operator.rpartition("::")[2]), None)
        return cls(
            model.graph if named is None else named, [f for f in functions if f is not named]
        )

    @property
    def opset(self) -> int:
        return self.body.opset_imports.get("", 0)

    def for_node(self, node: ir.Node) -> ir.Model:
        """Return a model with no functions, for the node's inputs and attributes."""
        helpers = [each.clone() for each in self.helpers]
        if isinstance(self.body, ir.Graph):
            model = ir.Model(self.body.clone(), ir_version=10, functions=helpers)
            common.RemoveInitializersFromInputsPass()(model)
        else:
            function = self.body.clone()
            inputs = [
                value and ir.val(f"input_{index}", value.dtype or ir.DataType.FLOAT, value.shape)
                for index, value in enumerate(node.inputs)
            ]
            _require_fit(node, len(function.inputs), len(function.outputs))
            call = ir.Node(
                function.domain, function.name, inputs, list(node.attributes.values()),
                overload=function.overload, num_outputs=len(function.outputs),
            )  # fmt: skip
            opsets = {function.domain: 1, **function.opset_imports}
            given = [value for value in inputs if value]
            graph = ir.Graph(given, call.outputs, nodes=[call], opset_imports=opsets, name="body")
            model = ir.Model(graph, ir_version=10, functions=[function, *helpers])
        common.InlinePass()(model)
        return model


def _require_fit(node: ir.Node, inputs: int, outputs: int) -> None:
    read = [
        i + 1 for i, value in enumerate(node.outputs) if value.uses() or value.is_graph_output()
    ]
    if inputs < len(node.inputs) or outputs < max(read, default=0):
        raise _misfit(node, inputs, outputs)


def _misfit(node: ir.Node, inputs: int, outputs: int) -> InputError:
    return InputError(
        f"Node {node.name!r} ({node.op_type}) has {sum(map(bool, node.inputs))} inputs and "
        f"{len(node.outputs)} outputs, and the function that you gave for it has {inputs} and "
        f"{outputs}. Make them agree."
    )


def splice(model: ir.Model, node: ir.Node, body: ir.Model, editor: Editor) -> None:
    """Replace the node with `body`, which is used up. It has one input for each of the node's."""
    scope, taken = node.graph, [value for value in node.inputs if value]
    assert scope is not None
    if len(body.graph.inputs) != len(taken):
        raise _misfit(node, len(body.graph.inputs), len(body.graph.outputs))
    _require_fit(node, len(node.inputs), len(body.graph.outputs))
    opset = max(body.opset_imports.setdefault("", model.opset_imports[""]), model.opset_imports[""])
    for each in (body, model):
        raise_opset(each, opset, f"The function for {node.op_type}")
    for domain in {each.domain for each in body.graph.all_nodes()}:
        model.opset_imports.setdefault(domain, body.opset_imports.get(domain, 1))
    results = insert_graph(node, body.graph, taken, editor)
    for old, result in zip(node.outputs, results, strict=False):
        if old.name:
            new = editor.before(node, "Identity", result)
            new.name, new.type, new.shape = old.name, old.type, old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
    scope.remove(node, safe=True)


def insert_graph(
    node: ir.Node, graph: ir.Graph, inputs: Sequence[ir.Value], editor: Editor
) -> list[ir.Value]:
    """Move a graph's nodes ahead of `node`, to read these inputs. Return its results."""
    assert node.graph is not None
    for scope in (graph, *graph.subgraphs()):
        made = (value for each in scope for value in each.outputs if value.name != "")
        for item in (*scope.inputs, *scope.initializers.values(), *made, *scope):
            item.name = editor.name(f"{node.name}{MARK}{item.name or 'node'}")
    outer = dict(zip(graph.inputs, inputs, strict=True))
    results, nodes = [outer.get(value, value) for value in graph.outputs], list(graph)
    graph.outputs.clear()
    for inner, value in outer.items():
        inner.replace_all_uses_with(value)
    for name in list(graph.initializers):
        node.graph.register_initializer(graph.initializers.pop(name))
    graph.remove(nodes)
    node.prepend(nodes)
    return results
