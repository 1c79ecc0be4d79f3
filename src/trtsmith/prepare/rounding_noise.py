"""Measures how far a quantised source's own rounding moves its outputs.

A difference in the last digit tips a rounding, which tips more in the next layer. So no other
runtime can follow such a model more closely than its rounding moves it.
"""

import logging
from dataclasses import replace

import onnx_ir as ir

from trtsmith.core.arrays import is_float
from trtsmith.errors import TrtsmithError
from trtsmith.formats.options.criteria import Criteria
from trtsmith.graph.edit import WIDE
from trtsmith.graph.passes import Context
from trtsmith.passes.lowerings.applying import lower
from trtsmith.passes.lowerings.runtime_only import is_onnx_runtimes
from trtsmith.runtime.onnxruntime.runner import OnnxRunner
from trtsmith.verification.reference import Reference

log = logging.getLogger(__name__)

_QUANTISING = "DynamicQuantize", "QLinear", "QuantizeLinear", "QGemm"
_ON_STEPS = {"Add", "Cast", "Clip", "Identity", "Transpose"}
_READING = (
    "ConvInteger", "DequantizeLinear", "MatMulInteger", "NhwcMaxPool", "QAttention",
)  # fmt: skip


def with_rounding_noise(reference: Reference, graph: ir.Model) -> Reference:
    """Tell the judge what the source's `graph` would give if it did not round its activations."""
    if not any(node.op_type.startswith(_QUANTISING) for node in graph.graph.all_nodes()):
        return reference
    log.info("Measuring the source's own rounding")
    try:
        runner = OnnxRunner(_unrounded(graph), literal=True)
        found = reference.for_the_cpu().judged_by(Criteria()).check(runner, 0, quiet=True)
    except TrtsmithError as error:  # The usual tolerances then stand, which are stricter.
        log.debug("It cannot be measured: %s", error)
        return reference
    given = reference.cases[0].parts[0].outputs
    noise = {
        each.name: each.error
        for each in found.by_output()
        if is_float(given[each.name].dtype) and 0 < each.error < float("inf")
    }
    return replace(reference, outputs=replace(reference.outputs, rounding_noise=noise))


def _unrounded(model: ir.Model) -> ir.Model:
    """Lower all that is quantised, and take out the roundings that this brings."""
    kinds = *_QUANTISING, *_READING
    while nodes := [
        n for n in model.graph.all_nodes() if n.op_type.startswith(kinds) or is_onnx_runtimes(n)
    ]:
        edit = lower(model, Context({str(node.name) for node in nodes}))
        model, done = edit.model, edit.changes
        if not done:
            break
    for node in model.graph.all_nodes():
        if node.op_type == "Round" and WIDE in str(node.name) and _stays_in_floats(node):
            node.op_type = "Identity"
    return model


def _stays_in_floats(rounding: ir.Node) -> bool:
    """Tell whether no Cast would cut off the fractions, and so add an error of its own."""
    pending = [rounding]
    for node in pending:
        if node.op_type == "Cast":
            return False
        pending += (each for each in node.successors() if each.op_type in _ON_STEPS)
    return True
