"""Measures what only a page shows."""

import logging

import onnx_ir as ir

from trtsmith.errors import TrtsmithError
from trtsmith.report.layers import NodeError, layer_of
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
    weights = {
        node.name: [str(value.name) for value in node.inputs if value and value.is_initializer()]
        for node in source.graph
    }
    return [NodeError(node, layer_of(node, weights[node]), error) for node, error in errors]
