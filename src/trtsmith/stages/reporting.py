"""Measures what only a page shows."""

import logging

import onnx_ir as ir

from trtsmith.errors import TrtsmithError
from trtsmith.verification.locate import errors_along
from trtsmith.verification.reference import Reference

log = logging.getLogger(__name__)


def along_layers(
    source: ir.Model, candidate: ir.Model, reference: Reference
) -> list[tuple[str, float]]:
    """Measure each node's error. There is none for a graph that only TensorRT can run."""
    log.info("Measuring the error along the layers")
    smallest = min(reference.cases, key=lambda case: case.size)
    try:
        return errors_along(source, candidate, smallest.inputs)
    except TrtsmithError as error:
        log.warning("The report has no error along the layers. %s", error)
        return []
