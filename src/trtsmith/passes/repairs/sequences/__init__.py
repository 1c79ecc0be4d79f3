"""Sequences and optional values inside a graph become plain tensors, as TensorRT has neither.

The graph is walked in order, and what each sequence holds is followed. Nodes that read one are
replaced, and then nothing needs those that made it. What cannot be followed stays, as a blocker.
"""

import onnx_ir as ir

from trtsmith.graph.describe import bodies, is_collection
from trtsmith.graph.edit import Editor
from trtsmith.graph.passes import Context
from trtsmith.graph.tidy import drop_unused, infer_types, raise_opset
from trtsmith.passes.repairs import repair
from trtsmith.passes.repairs.sequences import control
from trtsmith.passes.repairs.sequences.contents import Contents, Follower
from trtsmith.passes.repairs.sequences.operators import MAKERS, READERS


@repair(order=20)
def sequences(model: ir.Model, _: Context) -> str | None:
    if not any(node.op_type in MAKERS | READERS for node in model.graph.all_nodes()):
        return None
    raise_opset(model, 13, "Replacing sequences")
    _state_carried_ranks(model)
    changes = _walk(model.graph, Follower(Editor(model)))
    drop_unused(model)
    nodes = list(model.graph.all_nodes())
    if not any(n.op_type in READERS for n in nodes) and not any(
        map(is_collection, model.graph.outputs)
    ):
        changes += sum(map(control.drop_sequences, nodes))
        drop_unused(model)
    return "Sequences and optional values became plain tensors." if changes else None


def _walk(graph: ir.Graph, follower: Follower) -> int:
    """Follow the graph's sequences, and count the readers that were replaced."""
    count = 0
    for node in (node for node in list(graph) if not node.domain):
        if node.op_type == "Loop":
            control.enter_loop(node, follower)
        count += sum(_walk(body, follower) for body in bodies(node))
        if leave := control.LEAVERS.get(node.op_type):
            leave(node, follower)
        elif node.op_type in MAKERS or (
            node.op_type == "Identity" and is_collection(node.inputs[0])
        ):
            contents: Contents | None = MAKERS.get(node.op_type, _same)(node, follower)
            if contents is not None:
                follower.held[node.outputs[0]] = contents
        elif node.op_type in READERS and (result := READERS[node.op_type](node, follower)):
            follower.editor.replace(node, follower.editor.before(node, "Identity", result))
            count += 1
    return count


def _same(node: ir.Node, follower: Follower) -> Contents | None:
    return follower.of(node.inputs[0])


def _state_carried_ranks(model: ir.Model) -> None:
    """Give what a loop carries the rank that it starts with, since inference does not."""
    for loop in [node for node in model.graph.all_nodes() if node.op_type == "Loop"]:
        for outer, inner in zip(loop.inputs[2:], bodies(loop)[0].inputs[2:], strict=True):
            if (
                outer
                and outer.shape is not None
                and inner.shape is None
                and not is_collection(outer)
            ):
                inner.type, inner.shape = outer.type, ir.Shape([None] * len(outer.shape))
                infer_types(model)
