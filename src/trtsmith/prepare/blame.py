"""The framework's first layer whose result an exported graph does not have.

Exporters keep neither names nor layouts, so tensors are recognised by their values.
"""

from collections.abc import Sequence

import onnx_ir as ir

from trtsmith.core.arrays import Arrays
from trtsmith.frontends.frameworks.fingerprints import Fingerprint, Step, fingerprints
from trtsmith.runtime.onnxruntime.probe import inner_tensors, stream_tensors, tensor_shapes
from trtsmith.verification.results import Divergence

_SAME = 1e-5  # Between a tensor and itself, as one layer gives it and the next takes it.


def blame(steps: Sequence[Step], graph: ir.Model, inputs: Arrays, tolerance: float) -> Divergence:
    """`graph` is tidy."""
    if not steps:
        return Divergence(None, "the framework does not show this model's layers")
    names = list(inner_tensors(graph))
    computed = (
        array for _, array in stream_tensors(graph, names, inputs, tensor_shapes(graph, inputs))
    )
    present = [*fingerprints(inputs.values()), *fingerprints(computed)]

    def found(prints: Sequence[Fingerprint]) -> bool:
        return all(any(each.matches(other, tolerance) for other in present) for each in prints)

    agrees = [found(step.gives) for step in steps]
    for index in reversed(range(len(steps))):  # A result may be missing because it was fused away.
        agrees[index] = agrees[index] or any(
            agrees[later] and steps[later].gives and _feeds(steps[index], steps[later])
            for later in range(index + 1, len(steps))
        )
    method = f"compared the values of {len(steps)} layers with those in the graph"
    for step, agreed in zip(steps, agrees, strict=True):
        if not agreed:
            fault = "the graph has no tensor with its result"
            if not found(step.takes):
                fault = "its input is wrong already, so the fault is in the code just before it"
            return Divergence(step.name, method, step.kind, fault=fault)
    return Divergence(None, f"{method}; all are there, so some are probably in the wrong order")


def _feeds(step: Step, later: Step) -> bool:
    return any(given.matches(taken, _SAME) for given in step.gives for taken in later.takes)
