"""Fits a graph to one precision, within the tolerance."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import onnx_ir as ir

from trtsmith.artifact.records import Trial
from trtsmith.errors import ToleranceError, UnavailableError
from trtsmith.onnx_runtime.runner import OnnxRunner
from trtsmith.precision.calibration import Calibration
from trtsmith.precision.fitting import Mix, PrecisionSearch
from trtsmith.precision.recipe import Recipe
from trtsmith.spec.commands import ExportSpec
from trtsmith.spec.precisions import QUANTISED, RESOLUTIONS
from trtsmith.stages.repairing import PreparedModel
from trtsmith.verification.results import Verification

log = logging.getLogger(__name__)

_BEYOND_ROUNDING = 0.1


@dataclass(frozen=True)
class CheckedGraph:
    graph: ir.Model
    verification: Verification


T = TypeVar("T", bound=CheckedGraph)


@dataclass(frozen=True)
class Fitted(Generic[T]):
    """A result that meets the tolerance, and the types that it took."""

    recipe: Recipe
    mix: Mix
    result: T
    trials: tuple[Trial, ...] = ()  # What else was weighed.


def check_graph(model: PreparedModel, graph: ir.Model, tolerance: float) -> CheckedGraph:
    if not model.runnable:
        raise UnavailableError(
            "Only an engine can run this graph, so nothing can be verified without one. "
            "Use `trtsmith build` on a machine with the target GPU."
        )
    log.info("Checking the graph on ONNX Runtime")
    return CheckedGraph(graph, model.reference.check(OnnxRunner(graph, literal=True), tolerance))


def fit_precision(
    model: PreparedModel,
    calibration: Calibration | None,
    spec: ExportSpec,
    precision: str,
    finish: Callable[[ir.Model], T],
    wide: dict[str, str] | None = None,
) -> Fitted[T]:
    """Find the narrowest graph that passes. The emulation proposes, and `finish` decides."""
    start, tolerance = Recipe(precision, wide or {}, fp16_io=spec.fp16_io), spec.allowed_error
    search = PrecisionSearch(
        model.graph,
        start,
        model.reference,
        spec.keep_wide,
        calibration,
        spec.calibrator,
        model.runnable,
    )
    search.fit(tolerance)
    _refuse_disguise(tolerance, search)
    first = result = finish(search.graph())
    if not first.verification.passed and precision != "fp32":
        log.info("The result misses its tolerance, so more is kept wide")
        result = _widen_further(tolerance, search, first, finish)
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
    _refuse_disguise(tolerance, search)
    return Fitted(search.recipe, search.mix(), result)


def _widen_further(
    tolerance: float, search: PrecisionSearch, missed: T, finish: Callable[[ir.Model], T]
) -> T:
    best = missed

    def passes(graph: ir.Model) -> bool:
        nonlocal best
        result = finish(graph)
        best = result if result.verification.passed else best
        return result.verification.passed

    error = missed.verification.error
    if tolerance < error < 2 * tolerance:  # Aiming lower is far cheaper than building.
        before = search.recipe
        search.fit(0.9 * tolerance**2 / error)
        if search.recipe != before and passes(search.graph()):
            return best
    search.fit_by(passes)  # It settles on the last graph that passed.
    return best


def _refuse_disguise(tolerance: float, search: PrecisionSearch) -> None:
    """Refuse a result with nothing narrow in it: that is another precision under a false name.

    That is let through, with a note, only where a float type could have met the tolerance and
    particular nodes are at fault.
    """
    precision = search.recipe.precision
    if precision == "fp32" or search.mix().narrow_share > 0:
        return
    if precision in QUANTISED or tolerance < RESOLUTIONS[precision]:
        wider = "fp16" if precision in QUANTISED else "fp32"
        raise ToleranceError(
            f"No part of the model can be in {precision} within a tolerance of {tolerance:g}. "
            f"Raise --tolerance, or use --precision {wider}.",
            search.narrowest_verification(tolerance),
        )
