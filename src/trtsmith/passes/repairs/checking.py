"""Applies the repairs that a graph needs, and runs it before and after each."""

import logging
from collections.abc import Sequence

import onnx_ir as ir

from trtsmith.errors import BuildError
from trtsmith.formats.options.criteria import Criteria
from trtsmith.formats.records import Repair
from trtsmith.passes.repairs import repairs
from trtsmith.runtime.onnxruntime.runner import OnnxRunner
from trtsmith.verification.reference import Reference

log = logging.getLogger(__name__)

_ROUNDING = 1e-4


def repair_checked(
    model: ir.Model, reference: Reference, runnable: bool
) -> tuple[ir.Model, list[Repair]]:
    """Repair the graph. If it is not `runnable` here, the engine's own check is the only one."""
    done = []
    for repair, after in repairs(model, reference.profiles):
        if runnable:
            check_repair(model, after, [repair], reference)
        model = after
        done.append(repair)
    return model, done


def check_repair(
    model: ir.Model, after: ir.Model, made: Sequence[Repair], reference: Reference
) -> None:
    """Refuse the changes that were `made`, unless the graph is as right `after` them as before."""
    log.info("Checking the repair %s", ", ".join(dict.fromkeys(each.name for each in made)))
    reference = reference.judged_by(Criteria()).one_of_each_shape()
    before = reference.check(OnnxRunner(model, literal=True), 0).error
    found = reference.check(OnnxRunner(after, literal=True), max(2 * before, _ROUNDING))
    if not found.passed:
        raise BuildError(
            "The model needs a repair that changes its results. "
            f"{' '.join(each.description for each in made)} "
            f"{found.first_miss()} Make that change in the model itself."
        )
