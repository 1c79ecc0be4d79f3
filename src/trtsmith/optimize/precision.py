"""Fits a graph to one precision, within the tolerance."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec
import onnx_ir as ir

from trtsmith.errors import ToleranceError, UnavailableError
from trtsmith.formats.options.commands import ExportSpec
from trtsmith.formats.options.precisions import QUANTISED, RESOLUTIONS
from trtsmith.formats.records import Trial
from trtsmith.passes.precision.calibration import Calibration
from trtsmith.passes.precision.fitting import Mix, PrecisionSearch, Progress
from trtsmith.passes.precision.recipe import Recipe
from trtsmith.prepare.cache import remembered
from trtsmith.prepare.cache_keys import behaviour_of
from trtsmith.prepare.repair import PreparedModel
from trtsmith.runtime.onnxruntime.runner import OnnxRunner
from trtsmith.verification.advice import metric_advice
from trtsmith.verification.results import Verification

log = logging.getLogger(__name__)

_ROUNDS = 4
_MUCH_WIDENED = 0.9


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
    notes: tuple[str, ...] = ()
    trials: tuple[Trial, ...] = ()  # What else was weighed.


def check_graph(model: PreparedModel, graph: ir.Model, tolerance: float) -> CheckedGraph:
    if not model.runnable:
        raise UnavailableError(
            "Only an engine can run this graph, so nothing can be verified without one. "
            "Use `trtsmith build` on a machine with the target GPU."
        )
    log.info("Checking the graph on ONNX Runtime")
    runner = OnnxRunner(graph, literal=True)
    return CheckedGraph(graph, model.reference.for_the_cpu().check(runner, tolerance))


def fit_precision(
    model: PreparedModel,
    calibration: Calibration | None,
    spec: ExportSpec,
    precision: str,
    finish: Callable[[ir.Model], T],
    wide: dict[str, str] | None = None,
    builds: Callable[[ir.Model], bool] | None = None,
) -> Fitted[T]:
    """Find the narrowest graph that passes.

    The emulation proposes one from a few cases. `finish` makes the result and checks it on all; it
    may raise `ToleranceError` in place of returning one that misses. If it raises `BuildError`,
    `builds` is asked about other types.
    """
    search = PrecisionSearch(
        model.graph, precision, model.reference, spec, calibration, model.runnable, wide or {}
    )
    attempts = _Attempts(finish)
    _search(search, model, calibration, spec)
    _refuse_disguise(model, search, spec)
    with search.budget.paused():  # The first result is no part of the search.
        search.finish(attempts.passes, builds)
    for _ in range(_ROUNDS):
        if attempts.best or not search.refit(attempts.misses[-1]):
            break
        search.finish(attempts.passes, builds)
    if not attempts.best and precision != "fp32":
        log.info("The result still misses, so whole results are tried")
        search.fit_by(attempts.passes)  # It settles on the last graph that passed.
    if not attempts.best:
        first = attempts.misses[0]
        words = [first.first_miss(), *_advice(model, search, spec)]
        if precision != "fp32":
            words.insert(1, "It also misses with every node in FP32.")
        raise ToleranceError(
            " ".join([*words, "Raise --tolerance if that error is acceptable."]), first
        )
    _refuse_disguise(model, search, spec)
    notes = (*search.notes, *_advice(model, search, spec))
    return Fitted(search.settled(), search.mix(), attempts.best, notes)


def _search(
    search: PrecisionSearch, model: PreparedModel, calibration: Calibration | None, spec: ExportSpec
) -> None:
    """Let the emulation propose the types, or take its proposal from an earlier build."""
    own_metric = any(callable(each.kind) for each in spec.criteria.metrics.values())
    if not spec.cache or own_metric or search.recipe.precision == "fp32":
        search.fit()
        return

    def propose() -> Progress:
        search.fit()
        return search.progress

    def unless_cut_short(found: Progress) -> bytes | None:
        return None if search.budget.cut_short else msgspec.json.encode(found)

    limits = spec.allowed_error, spec.criteria, spec.search_trials, spec.calibrator
    behaviour, ranges = (
        behaviour_of(model.graph, model.reference, model.export.source.identity),
        calibration and calibration.ranges,
    )
    key = "search", behaviour, search.recipe, limits, ranges
    search.resume(remembered(key, propose, unless_cut_short, msgspec.json.Decoder(Progress).decode))


class _Attempts(Generic[T]):
    def __init__(self, finish: Callable[[ir.Model], T]) -> None:
        self._finish = finish
        self.best: T | None = None  # The last that passed.
        self.misses: list[Verification] = []

    def passes(self, graph: ir.Model) -> bool:
        try:
            found = (result := self._finish(graph)).verification
        except ToleranceError as miss:
            if miss.final:
                raise
            found = miss.verification
        if found.passed:
            self.best = result
        else:
            self.misses.append(found)
        return found.passed


def _advice(model: PreparedModel, search: PrecisionSearch, spec: ExportSpec) -> Iterator[str]:
    """Yield what might let more of the graph be narrow: a longer search, or a metric."""
    if search.budget.cut_short:
        yield (
            f"The search was cut short by its deadline of {spec.search_seconds:g} s, so another "
            "build may choose other types. With more (--search-seconds), less may stay in FP32."
        )
    elif search.budget.exhausted:
        yield (
            f"The search was limited by its {spec.search_trials} trials. With more "
            "(--search-trials), less may stay in FP32."
        )
    if model.runnable and search.has_widened and search.narrow_share() < _MUCH_WIDENED:
        log.info("Looking for a metric that suits the outputs")
        runner = OnnxRunner(search.narrowest_graph(), literal=True)
        yield from metric_advice(model.reference.for_the_cpu(), runner, spec.allowed_error)


def _refuse_disguise(model: PreparedModel, search: PrecisionSearch, spec: ExportSpec) -> None:
    """Refuse a result with nothing narrow in it: that is another precision than was asked for.

    That is let through, under the name fp32, only where a float type could have met the tolerance
    and particular nodes are at fault.
    """
    precision, tolerance = search.recipe.precision, spec.allowed_error
    if precision == "fp32" or search.narrow_share() > 0:
        return
    if precision in QUANTISED or tolerance < RESOLUTIONS[precision]:
        wider = "fp16" if precision in QUANTISED else "fp32"
        words = [
            f"No part of the model can be in {precision} within a tolerance of {tolerance:g}.",
            *_advice(model, search, spec),
            f"Raise --tolerance, or use --precision {wider}.",
        ]
        narrowest = check_graph(model, search.narrowest_graph(), tolerance)
        raise ToleranceError(" ".join(words), narrowest.verification)
