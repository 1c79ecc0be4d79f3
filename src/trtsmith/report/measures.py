"""Measures what only a page shows."""

import logging

import onnx_ir as ir

from trtsmith.errors import TrtsmithError
from trtsmith.graph.edit import DECODING, FRAMING, WIDE
from trtsmith.report.layers import NodeError, layers_of
from trtsmith.verification.locate import errors_along
from trtsmith.verification.reference import Reference

log = logging.getLogger(__name__)


def along_layers(source: ir.Model, candidate: ir.Model, reference: Reference) -> list[NodeError]:
    """Measure each node's error. There is none for a graph that only TensorRT can run."""
    log.info("Measuring the error along the layers")
    smallest = min(reference.cases, key=lambda case: case.size)
    try:
        errors = errors_along(source, candidate, smallest.inputs)
    except TrtsmithError as error:
        log.warning("The report has no error along the layers. %s", error)
        return []
    steps = FRAMING + WIDE, DECODING + WIDE  # They are none of the model's layers.
    weights = {
        str(node.name): [str(each.name) for each in node.inputs if each and each.is_initializer()]
        for node in source.graph
        if not str(node.name).startswith(steps)
    }
    layers = layers_of(weights)
    return [NodeError(node, layers[node], error) for node, error in errors if node in layers]
