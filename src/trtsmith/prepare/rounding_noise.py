"""Measures how far a quantized source's own rounding moves its outputs.

A difference in the last digit tips a rounding, which tips more in the next layer. So no other
runtime can follow such a model more closely than it follows itself with those digits changed.
"""

import logging
from dataclasses import replace

import onnx_ir as ir

from trtsmith.core.arrays import is_float
from trtsmith.verification.reference import Reference

log = logging.getLogger(__name__)

_QUANTISING = "DynamicQuantize", "QLinear", "QuantizeLinear", "QGemm"


def with_rounding_noise(reference: Reference, graph: ir.Model) -> Reference:
    if not any(node.op_type.startswith(_QUANTISING) for node in graph.graph.all_nodes()):
        return reference
    log.info("Measuring the source's own rounding")
    judge = reference.outputs
    calls = dict.fromkeys(part for case in reference.for_the_cpu().cases for part in case.parts)

    def worst(name: str) -> float:
        found = filter(None, map(judge.rounding(name).largest, calls))
        return float(max((each.errors.max(initial=0) for each in found), default=0))

    floats = (name for name in judge.facts if is_float(judge.calls[0].outputs[name].dtype))
    noise = {name: size for name in floats if 0 < (size := worst(name)) < float("inf")}
    return replace(reference, outputs=replace(judge, rounding_noise=noise))
