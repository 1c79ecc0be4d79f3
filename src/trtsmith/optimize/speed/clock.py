"""Times engines on the GPU."""

import statistics
import threading
import time
from collections.abc import Sequence

from trtsmith.core.shapes import choose_profile
from trtsmith.core.side_by_side import side_by_side
from trtsmith.core.timing import undisturbed
from trtsmith.optimize.compiler import Compiler
from trtsmith.optimize.miscompiles.parts import Part
from trtsmith.optimize.outcome import Outcome, Timing
from trtsmith.optimize.speed.roofline import Limits
from trtsmith.runtime.runner import Runner
from trtsmith.verification.cases import Case

_ROUNDS, _RUNS = 5, 30
_TIMED = ("opt", "min", "max", "listed", "saved")


def timed_cases(compiler: Compiler) -> list[Case]:
    """Return a call of each shape that matters, the optimal one first."""
    return [case for case in compiler.model.reference.cases if case.label in _TIMED]


class Clock:
    """All that reads the time here, so that a test can decide what is fast."""

    now = staticmethod(time.monotonic)
    _turn = threading.Lock()  # Engines compile side by side, and are timed one at a time.

    def device_seconds(self, compiler: Compiler, engine: Outcome, runs: int) -> list[list[float]]:
        """Time the engine's runs at each shape that matters."""
        cases = timed_cases(compiler)
        if engine.built is None:
            return self._apart(compiler, engine, cases, runs)
        with compiler.loaded(engine.plan) as pool:
            side_by_side(lambda case: pool(case.inputs), cases, pool._side_by_side)  # RTX compiles.
            with self._turn:
                return [pool._device_seconds(case.inputs, runs) for case in cases]

    def _apart(
        self, compiler: Compiler, engine: Outcome, cases: list[Case], runs: int
    ) -> list[list[float]]:
        """Build each shape's profile by itself. That is done side by side, unlike a whole plan."""
        recipe, builder = engine.recipe, compiler.builder
        profiles, settings = (*recipe.profiles, *recipe.exact_profiles), vars(recipe.settings)

        def timed(case: Case) -> list[float]:
            plan = build([profiles[choose_profile(profiles, case.shapes)]])
            try:
                with builder.load(plan) as running:
                    running(case.inputs)  # RTX compiles.
                    with self._turn:
                        return running._device_seconds(case.inputs, runs)
            finally:
                plan.delete()

        with builder.building(engine.graph, compiler.model.values, **settings) as build:
            return side_by_side(timed, cases, compiler.width)

    def layer_seconds(
        self, compiler: Compiler, engine: Outcome, case: Case
    ) -> list[tuple[list[str], str, float]]:
        with compiler.builder.load(engine.plan) as running, self._turn:
            return running._layer_seconds(case.inputs, _ROUNDS)

    def part_seconds(self, runner: Runner, part: Part) -> Sequence[float]:
        with self._turn:
            return runner._device_seconds(part.inputs, 2 * _RUNS)

    def limits(self, compiler: Compiler) -> Limits:
        assert compiler.builder.gpu is not None
        return Limits.of(compiler.builder.gpu.index, compiler.builder.gpu.target)


def timing_of(compiler: Compiler, engine: Outcome, clock: Clock) -> Timing:
    by_case = clock.device_seconds(compiler, engine, (1 + _ROUNDS) * _RUNS)
    rounds = [
        statistics.geometric_mean(undisturbed(t[start : start + _RUNS]) for t in by_case)
        for start in range(_RUNS, (1 + _ROUNDS) * _RUNS, _RUNS)  # The first round only warms up.
    ]
    middle = statistics.median(rounds)
    usual = [undisturbed(times[_RUNS:]) for times in by_case]
    return Timing(middle * 1e3, (max(rounds) - min(rounds)) / middle, usual)
