"""Chooses the bounds of the sizes that depend on the data."""

import math

import onnx_ir as ir

from trtsmith.passes.lowerings.padding.makers import SIZED_BY_DATA, ranges_of_data
from trtsmith.runtime.onnxruntime.probe import cut_at
from trtsmith.runtime.onnxruntime.runner import OnnxRunner
from trtsmith.verification.reference import Reference

_HEADROOM, _MULTIPLE = 2, 64


def choose_bounds(
    model: ir.Model, reference: Reference | None, given: int | None
) -> dict[str, int]:
    """Give every such node the user's bound. Otherwise only a Range needs one, from its runs."""
    ranges = ranges_of_data(model)
    if given is not None:
        others = (node for node in model.graph.all_nodes() if node.op_type in SIZED_BY_DATA)
        return {str(node.name): given for node in (*ranges, *others)}
    if not ranges or reference is None:
        return {}
    names = {str(node.name): str(node.outputs[0].name) for node in ranges}
    runner = OnnxRunner(cut_at(model, names.values()), literal=True)
    sizes = [
        {node: len(found[name]) for node, name in names.items()}
        for found in (runner(case.inputs) for case in reference.cases)
    ]
    return {
        node: _MULTIPLE * math.ceil(_HEADROOM * max(1, *(each[node] for each in sizes)) / _MULTIPLE)
        for node in names
    }
