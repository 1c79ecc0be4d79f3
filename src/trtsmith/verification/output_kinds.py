"""What a graph shows about the meaning of its outputs."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from trtsmith.graph.describe import ancestry, bodies, constant, values_of_data
from trtsmith.verification.cases import Call
from trtsmith.verification.kinds import LABELS, RANKED_ROWS, VALUES

_ORDERLY = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_CHOICES = {"ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}


class OutputKind(NamedTuple):
    name: str
    decider: ir.Node | None = None  # The node that picks the labels, or ranks the rows.
    reads_values: bool = True  # False if it follows from shapes and constants alone.


def output_kinds(model: ir.Model) -> dict[str, OutputKind]:
    """Find each output's kind. The graph must be tidy."""
    rankers = [node for node in model.graph if node.op_type == "TopK"]
    live = values_of_data(model)
    return {
        str(value.name): _kind(value, rankers)._replace(reads_values=value in live)
        for value in model.graph.outputs
    }


def _kind(value: ir.Value, rankers: list[ir.Node]) -> OutputKind:
    maker = _behind(value)
    if maker and maker.op_type in _CHOICES and (taken := maker.inputs[0]) and taken.dtype:
        return OutputKind(LABELS, maker) if taken.dtype.is_floating_point() else OutputKind(VALUES)
    upstream = ancestry(value) if rankers else set()
    if ranker := next((n for n in reversed(rankers) if n.outputs[1] in upstream), None):
        return OutputKind(RANKED_ROWS, ranker)
    return OutputKind(VALUES)


def _behind(value: ir.Value | None) -> ir.Node | None:
    """Return the node that makes the value, but for those that only pass it on."""
    node = value.producer() if value else None
    while node and node.op_type in _ORDERLY and node.inputs[0] and constant(node.inputs[0]) is None:
        node = node.inputs[0].producer()
    return node


def selected_outputs(graph: ir.Model, calls: Sequence[Call]) -> list[str]:
    """Name the outputs that have one row for each box that a NonMaxSuppression keeps."""
    kept = {value for node in graph.graph if suppresses(node) for value in node.outputs}
    names = [
        str(value.name)
        for value in (graph.graph.outputs if kept else ())
        if value.shape and not isinstance(value.shape[0], int) and kept & ancestry(value)
    ]
    lengths = [[call.outputs[name].shape[:1] for call in calls] for name in names]
    return [n for n, own in zip(names, lengths, strict=True) if own == lengths[0] and all(own)]


def suppresses(node: ir.Node) -> bool:
    inner = (each for body in bodies(node) for each in body.all_nodes())
    return any(each.op_type == "NonMaxSuppression" for each in (node, *inner))
