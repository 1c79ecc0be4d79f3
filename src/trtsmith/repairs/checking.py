"""Applies the repairs that a graph needs, and runs it before and after each."""

import logging

import onnx_ir as ir

from trtsmith.artifact.records import Repair
from trtsmith.errors import BuildError
from trtsmith.onnx_runtime.runner import OnnxRunner
from trtsmith.repairs import repairs
from trtsmith.spec.criteria import Criteria
from trtsmith.verification.reference import Reference

log = logging.getLogger(__name__)

_ROUNDING = 1e-4


def repair_checked(
    model: ir.Model, reference: Reference, runnable: bool
) -> tuple[ir.Model, list[Repair]]:
    """Repair the graph. If it is not `runnable` here, the engine's own check is the only one."""
    done, reference = [], reference.judged_by(Criteria()).one_of_each_shape()
    for repair, after in repairs(model, reference.profiles):
        if runnable:
            log.info("Checking the repair %s", repair.name)
            before = reference.check(OnnxRunner(model, literal=True), 0).error
            found = reference.check(OnnxRunner(after, literal=True), max(2 * before, _ROUNDING))
            if not found.passed:
                raise BuildError(
                    f"The model needs a repair that changes its results. {repair.description} "
                    f"{found.first_miss()} Make that change in the model itself."
                )
        model = after
        done.append(repair)
    return model, done
