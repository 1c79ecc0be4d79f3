"""Finds the narrowest types that pass. The emulation proposes, and whole results correct it."""

import logging
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace

import msgspec

from trtsmith.errors import BuildError, ToleranceError
from trtsmith.formats.options.commands import ExportSpec
from trtsmith.formats.options.precisions import CALIBRATED, QUANTISED, RESOLUTIONS
from trtsmith.formats.recipe import Recipe
from trtsmith.formats.records import Types
from trtsmith.optimize.driver import Driver, Proposer, check_graph
from trtsmith.optimize.outcome import Outcome
from trtsmith.passes.precision.budget import WHOLE_RESULT
from trtsmith.passes.precision.calibration import Calibration
from trtsmith.passes.precision.fitting import PrecisionSearch, Progress
from trtsmith.prepare.cache import remembered
from trtsmith.prepare.cache_keys import behaviour_of
from trtsmith.prepare.repair import PreparedModel
from trtsmith.runtime.onnxruntime.runner import OnnxRunner
from trtsmith.runtime.tensorrt.messages import ParseError
from trtsmith.verification.advice import changed_answers, metric_advice, way_to_accept

log = logging.getLogger(__name__)

_ROUNDS = 4
_MUCH_WIDENED = 0.9

Steps = Generator[Recipe, Outcome, Outcome]  # Is sent what became of each, and returns one of them.


class WiderTypes(Proposer):
    """It comes last, so it hears of a recipe only once the others have done what they can."""

    def __init__(
        self,
        driver: Driver,
        calibration: Calibration | None,
        precision: str,
        wide: Mapping[str, str],
        recipe_of: Callable[[Types], Recipe],
        builds: Callable[[Types], bool] | None = None,
        unquantised: Mapping[str, str] | None = None,
    ) -> None:
        """The `wide` and the `unquantised` nodes stay so.

        If the builder fails, `builds` is asked about other types.
        """
        self._model, self._spec = model, spec = driver.model.in_precision(precision), driver.spec
        self._recipe_of, self._builds = recipe_of, builds
        self.search = PrecisionSearch(
            driver.graphs,
            precision,
            model.reference,
            spec,
            calibration,
            model.runnable,
            wide,
            unquantised or {},
        )
        _emulate(self.search, model, calibration, spec)
        _refuse_disguise(model, self.search, spec)
        self._steps = self._until_one_passes()
        self.first = next(self._steps)

    def propose(self, last: Outcome) -> Recipe | None:
        try:
            return self._steps.send(last)
        except StopIteration:
            return None

    def notes(self, final: Recipe) -> Iterator[str]:
        yield from self.search.notes
        yield from _advice(self._model, self.search, self._spec)
        if final.types.precision in CALIBRATED and self._model.runnable:
            runner = OnnxRunner(self.search.graph(final.types), literal=True)
            yield from changed_answers(
                self._model.reference.for_the_cpu(), runner, self._spec.allowed_error
            )

    def _until_one_passes(self) -> Steps:
        search = self.search
        with search.budget.paused():  # The first result is no part of the search.
            first = last = yield from self._one_that_builds()
        for _ in range(_ROUNDS):
            if not (last.miss and search.refit(last.miss)):
                break
            last = yield from self._one_that_builds()
        if last.miss and search.types.precision != "fp32":
            log.info("The result still misses, so whole results are tried")
            last = yield from self._by_whole_results(last)
        if last.miss and first.miss:
            words = [first.miss.first_miss(), *_advice(self._model, search, self._spec)]
            if search.types.precision != "fp32":
                words.insert(1, "It also misses with every node in FP32.")
            words.append(f"{way_to_accept(last.miss)} if that error is acceptable.")
            raise ToleranceError(" ".join(words), first.miss)
        search.adopt(last.recipe.types)
        _refuse_disguise(self._model, search, self._spec)
        return (yield replace(last.recipe, types=search.settled()))  # With the reasons.

    def _one_that_builds(self) -> Steps:
        search = self.search
        outcome = yield self._recipe_of(search.settled())
        if (failure := self._of_the_types(outcome)) and self._builds:
            with search.budget.paused():
                search.widen_to_build(self._builds, failure)
            outcome = yield self._recipe_of(search.settled())
        if outcome.failure:
            raise outcome.failure
        search.adopt(outcome.recipe.types)
        return outcome

    def _by_whole_results(self, best: Outcome) -> Steps:
        """Return the last that passed, or else `best`. A mix that does not build is a miss."""
        questions = self.search.by_whole_results()
        types = next(questions, None)
        while types:
            with self.search.budget.trial(WHOLE_RESULT):
                outcome = yield self._recipe_of(types)
            if outcome.failure and not self._of_the_types(outcome):
                raise outcome.failure
            best = outcome if outcome.passed else best
            try:
                types = questions.send(outcome.passed)
            except StopIteration:
                break
        return best

    def _of_the_types(self, outcome: Outcome) -> BuildError | None:
        """Return the outcome's failure, if wider types may avoid it."""
        failure = outcome.failure
        if not isinstance(failure, BuildError) or isinstance(failure, ParseError):
            return None
        return failure if self.search.can_widen(outcome.recipe.types) else None


def _emulate(
    search: PrecisionSearch, model: PreparedModel, calibration: Calibration | None, spec: ExportSpec
) -> None:
    """Let the emulation propose the types, or take its proposal from an earlier build."""
    own_metric = any(callable(each.kind) for each in spec.criteria.metrics.values())
    if not spec.cache or own_metric or search.types.precision == "fp32":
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
    key = "search", behaviour, search.types, limits, ranges
    search.resume(remembered(key, propose, unless_cut_short, msgspec.json.Decoder(Progress).decode))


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
    precision, tolerance = search.types.precision, spec.allowed_error
    if precision == "fp32" or search.narrow_share() > 0:
        return
    if precision in QUANTISED or tolerance < RESOLUTIONS[precision]:
        wider = "fp16" if precision in QUANTISED else "fp32"
        narrowest = check_graph(model, search.narrowest_graph(), tolerance)
        words = [
            f"No part of the model can be in {precision} within a tolerance of {tolerance:g}.",
            *_advice(model, search, spec),
            f"{way_to_accept(narrowest)}, or use --precision {wider}.",
        ]
        raise ToleranceError(" ".join(words), narrowest)
