"""Finds the nodes that TensorRT's parser takes in FP32, and rejects in a 16-bit type."""

import logging

import onnx_ir as ir

from trtsmith.compile.builder import Builder
from trtsmith.passes.precision.cast import narrow, narrowable
from trtsmith.passes.precision.guards import guarded
from trtsmith.passes.precision.search import needed_items
from trtsmith.passes.precision.typing import at_opset_for, float_type

log = logging.getLogger(__name__)

_MOST_BLIND_PARSES = 64


def rejected_when_narrow(
    builder: Builder, graph: ir.Model, precision: str = "fp16"
) -> dict[str, str]:
    """Return the nodes that must stay wide for the graph to parse, beyond the guarded ones.

    `graph` is tidy, and parses as it is. Each node's name gives the reason.
    """
    model, dtype = at_opset_for(precision, graph), float_type(precision)
    wide, rejected = guarded(model, dtype), dict[str, str]()
    free = [str(node.name) for node in narrowable(model, dtype) if node.name not in wide]

    parses = 0

    def parses_without(names: list[str]) -> bool:
        nonlocal parses
        parses += 1
        return not builder.parse(narrow(model, dtype, {*wide, *rejected, *names}))

    while faults := builder.parse(narrow(model, dtype, wide | rejected)):
        log.info("Looking for the nodes that cannot be %s", dtype.name.lower())
        found = {fault.node: fault for fault in faults if fault.node in free}
        if not found:  # The fault shows at another node than its cause, or at none.
            if not parses_without(free):
                return {}
            needed = needed_items(free, parses_without, lambda: parses < _MOST_BLIND_PARSES)
            found = dict.fromkeys(needed, faults[0])
        for name, fault in found.items():
            free.remove(name)
            rejected[name] = (
                f"TensorRT's parser rejects it in {dtype.name.lower()}: {fault.message}"
            )
    return rejected
