"""Computes, from the source's graph, the scores behind its labels and rankings."""

import functools
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.runtime.onnxruntime.probe import cut_at
from trtsmith.runtime.onnxruntime.runner import OnnxRunner
from trtsmith.verification.cases import Call
from trtsmith.verification.kinds import LABELS
from trtsmith.verification.output_kinds import OutputKind
from trtsmith.verification.ties import Choice, Ties


def ties_of(graph: ir.Model, kinds: Mapping[str, OutputKind]) -> Ties | None:
    """Find the choices among the outputs. `graph` is the source's own, in floats."""
    outputs: dict[ir.Node, list[str]] = {}
    for name, kind in kinds.items():
        if kind.decider:
            outputs.setdefault(kind.decider, []).append(name)
    choices, deciding = [], dict[str, ir.Value]()
    for node, names in outputs.items():
        labels = kinds[names[0]].name == LABELS
        values = [v for v in (node.inputs if labels else node.outputs[:1]) if v is not None]
        deciding |= {str(value.name): value for value in values}
        axis = node.attributes.get_int("axis", 0 if labels else -1) or 0
        choices.append(Choice(tuple(names), tuple(str(v.name) for v in values), labels, axis))
    computed = [name for name, value in deciding.items() if value.producer()]

    @functools.cache
    def runner() -> OnnxRunner:
        return OnnxRunner(cut_at(graph, computed), literal=True)

    def scores(call: Call) -> dict[str, np.ndarray]:
        known = call.inputs | (runner()(call.inputs) if computed else {})
        return {n: np.asarray(known.get(n, constant(value))) for n, value in deciding.items()}

    return Ties(choices, scores) if choices else None
