"""A result of one precision that meets the tolerance."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import onnx_ir as ir

from trtsmith.errors import ToleranceError
from trtsmith.precision.kinds import QUANTISED, RESOLUTIONS
from trtsmith.precision.lowering import Lowering
from trtsmith.stages.compiling import Checked
from trtsmith.stages.task import Task

log = logging.getLogger(__name__)

T = TypeVar("T", bound=Checked)
_BEYOND_ROUNDING = 0.1


@dataclass(frozen=True)
class Candidate(Generic[T]):
    lowering: Lowering
    result: T


def passing_candidate(task: Task, precision: str, finish: Callable[[ir.Model], T]) -> Candidate[T]:
    """The emulation proposes a graph, and the finished result has the last word."""
    lowering = task.lower(precision)
    _refuse_disguise(task, lowering)
    first = result = finish(lowering.graph())
    if not first.verification.passed and precision != "fp32":
        log.info("The result misses its tolerance, so more is kept wide")
        result = _widen_further(task, lowering, first, finish)
    if not result.verification.passed:
        advice = "Raise --tolerance if that error is acceptable."
        if first.verification.engine_executed and result.verification.error > _BEYOND_ROUNDING:
            advice = (
                "That is too much for rounding, so TensorRT probably computes a node wrongly. "
                "Try another version or range."
            )
        elif first.verification.engine_executed:
            advice = f"TensorRT computes FP32 in TF32, which keeps about three digits. {advice}"
        if precision != "fp32":
            advice = f"It also misses with every node in FP32. {advice}"
        raise ToleranceError(f"{first.verification.first_miss()} {advice}", first.verification)
    _refuse_disguise(task, lowering)
    return Candidate(lowering, result)


def _widen_further(task: Task, lowering: Lowering, missed: T, finish: Callable[[ir.Model], T]) -> T:
    best = missed

    def passes(graph: ir.Model) -> bool:
        nonlocal best
        result = finish(graph)
        best = result if result.verification.passed else best
        return result.verification.passed

    error = missed.verification.error
    if task.tolerance < error < 2 * task.tolerance:  # Aiming lower is far cheaper than building.
        before = lowering.recipe
        lowering.fit(0.9 * task.tolerance**2 / error)
        if lowering.recipe != before and passes(lowering.graph()):
            return best
    lowering.fit_by(passes)  # It settles on the last graph that passed.
    return best


def _refuse_disguise(task: Task, lowering: Lowering) -> None:
    """A result with nothing narrow left in it is another precision under a false name.

    That is let through, with a note, only where a float type could have met the tolerance and
    particular nodes are at fault.
    """
    precision = lowering.recipe.precision
    if precision == "fp32" or lowering.mix().narrow_share > 0:
        return
    if precision in QUANTISED or task.tolerance < RESOLUTIONS[precision]:
        wider = "fp16" if precision in QUANTISED else "fp32"
        raise ToleranceError(
            f"No part of the model can be in {precision} within a tolerance of {task.tolerance:g}. "
            f"Raise --tolerance, or use --precision {wider}.",
            lowering.narrowest_verification(task.tolerance),
        )
