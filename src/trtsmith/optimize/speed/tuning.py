"""Times rivals of an engine that passes, and keeps the fastest that passes too."""

import contextlib
import logging
import time
from collections.abc import Sequence
from dataclasses import replace

from trtsmith.compile.exact_profiles import room_for_builders
from trtsmith.core.shapes import corner
from trtsmith.core.side_by_side import meanwhile, side_by_side
from trtsmith.errors import TrtsmithError
from trtsmith.formats.recipe import Recipe
from trtsmith.formats.records import Trial
from trtsmith.optimize.compiler import Compiler
from trtsmith.optimize.driver import Driver
from trtsmith.optimize.outcome import Fitted, Outcome
from trtsmith.optimize.speed import rivals
from trtsmith.optimize.speed.clock import Clock, timed_cases
from trtsmith.optimize.speed.rivals import Rival
from trtsmith.optimize.speed.roofline import work_of

log = logging.getLogger(__name__)

_FOR_LAYERS = 0.4  # The share of its time that `--tune` gives to per-layer tuning.
_FOR_SMALL_ENGINES = 0.4  # Of that. The engine that has the winners is built in the rest.
_PLAIN_SECONDS, _LEAST_OPERATIONS = 60, 50_000_000
_SLOW_BUILDS = 2  # TensorRT proper gets the time of so many of its first build beside that.
_SPENT = "not tried: the time budget was spent"


def speed_up(driver: Driver, start: Fitted, clock: Clock) -> Fitted:
    """Tune if asked to. Otherwise, only time the graph with its rewrites and without."""
    compiler, began, first = driver.compiler, clock.now(), start.outcome
    spec, starts_rewritten = compiler.spec, compiler.builder.toolchain.compiles_at_run_time
    contest, usual = _Contest(driver, clock, first), None
    if spec.tune:
        usual, ms = _FOR_LAYERS * spec.tune_seconds, driver.time(first.recipe, clock).ms
        contest.trials.append(Trial("the defaults", True, "the starting point", ms))
    if not starts_rewritten and spec.layer_seconds != 0 and _worth_timing(compiler):
        given = spec.tune_seconds if spec.tune else spec.layer_seconds
        limit = given or _PLAIN_SECONDS + _SLOW_BUILDS * contest.longest
        contest.hold(rivals.rewritten(compiler, first), began + limit)
        first = contest.best
    if seconds := usual if spec.layer_seconds is None else spec.layer_seconds:
        by_layer = rivals.by_layer(driver, clock, _FOR_SMALL_ENGINES * seconds, contest.trials)
        contest.hold([by_layer, *rivals.plainer(first)], began + seconds)
        if contest.has_timed(rivals.NO_EXACT_PROFILES):
            contest.hold(rivals.lighter(driver, clock, first), began + seconds)
    elif _meets_only_no_rewrites(compiler, first.recipe):
        contest.hold([rivals.NO_REWRITES], began + _PLAIN_SECONDS)
    for rival in rivals.single_changes(compiler, contest.best) if spec.tune else ():
        contest.hold([rival], began + spec.tune_seconds)
    return replace(start, outcome=contest.best, trials=(*start.trials, *contest.trials))


def evaluate_beside_its_rival(driver: Driver, first: Recipe, clock: Clock) -> None:
    """On a machine with room for both, prepare meanwhile to time the graph without rewrites."""
    compiler, (graph, recipe) = driver.compiler, driver.graphs.final(first)
    builders = len(recipe.profiles) + len(recipe.exact_profiles) + len(timed_cases(compiler))
    if room_for_builders(graph) > builders + 1 and _meets_only_no_rewrites(compiler, recipe):
        plain = driver.graphs.final(replace(recipe, rewrites={}))
        with meanwhile(lambda: clock.prepare(compiler, *plain)):
            driver.evaluate(first)


def _meets_only_no_rewrites(compiler: Compiler, recipe: Recipe) -> bool:
    is_default = compiler.spec.layer_seconds is None and not compiler.spec.tune
    rewritten = compiler.builder.toolchain.compiles_at_run_time and bool(recipe.rewrites)
    return is_default and rewritten and _worth_timing(compiler)


def _worth_timing(compiler: Compiler) -> bool:
    """A model may be too small to gain, and one for a DLA may not run on the GPU."""
    work = work_of(compiler.model.graph, corner(compiler.model.reference.profiles[0], "max"))
    large = sum(each.operations for each in work.values()) >= _LEAST_OPERATIONS
    return large and compiler.spec.dla is None


class _Contest:
    def __init__(self, driver: Driver, clock: Clock, best: Outcome) -> None:
        assert best.built is not None
        self._driver, self._clock, self.best, self.trials = driver, clock, best, list[Trial]()
        self.longest = best.built.seconds  # What a rival has taken to build and to time.

    def has_timed(self, rival: Rival) -> bool:
        return any(each.option == rival.option and each.device_ms for each in self.trials)

    def hold(self, entrants: Sequence[Rival], deadline: float) -> None:
        """Make these side by side, so that none waits for another, and then judge them in turn."""
        if self._clock.now() + self.longest > deadline:
            why = f"{_SPENT}, as each engine takes {self.longest:.0f} s"
            self.trials += (Trial(each.option, False, why) for each in entrants)
            return
        if not entrants:
            return
        self._driver.time(self.best.recipe, self._clock)
        found: dict[Rival, Recipe | str | None] = dict.fromkeys(entrants, _SPENT)

        def enter(rival: Rival) -> None:
            found[rival] = self._timed(rival)

        with (
            self._driver.compiler.workbench(self.best.recipe) as bench,
            contextlib.suppress(TimeoutError),
        ):
            left = deadline - self._clock.now()
            side_by_side(enter, entrants, bench.width, time.monotonic() + left)
        for rival, made in found.items():
            if isinstance(made, str):
                self.trials.append(Trial(rival.option, False, made))
            elif made:
                self.trials.append(self._judged(rival, made))

    def _timed(self, rival: Rival) -> Recipe | str | None:
        """Return the rival's recipe once it is timed, or why it could not be."""
        try:
            if recipe := rival.propose(self.best):
                log.info("Tuning: %s", rival.option)
                began = self._clock.now()
                self._driver.time(recipe, self._clock)
                self.longest = max(self.longest, self._clock.now() - began)
        except TrtsmithError as error:
            return str(error)
        return recipe

    def _judged(self, rival: Rival, recipe: Recipe) -> Trial:
        timing, to_beat = (self._driver.time(r, self._clock) for r in (recipe, self.best.recipe))
        faster, words = timing.beats(to_beat)
        if not (faster or (rival.is_lighter and not to_beat.beats(timing)[0])):
            return Trial(rival.option, False, words, timing.ms)
        try:  # Only a winner is worth a check.
            outcome = self._driver.evaluate(recipe)
        except TrtsmithError as error:
            return Trial(rival.option, False, str(error))
        if not outcome.passed:
            why = outcome.miss.first_miss() if outcome.miss else str(outcome.failure)
            return Trial(rival.option, False, why)
        self.best = outcome
        return Trial(rival.option, True, words, timing.ms)
