"""Times engines on the GPU."""

import statistics
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import onnx_ir as ir

from trtsmith.compile.exact_profiles import room_for_builders
from trtsmith.compile.plan import Plan
from trtsmith.core.side_by_side import side_by_side
from trtsmith.core.timing import undisturbed
from trtsmith.formats.recipe import Recipe
from trtsmith.optimize.compiler import Compiler
from trtsmith.optimize.miscompiles.parts import Part
from trtsmith.optimize.outcome import Outcome, Timing
from trtsmith.optimize.speed.roofline import Limits
from trtsmith.runtime.pool import engines_that_fit
from trtsmith.runtime.runner import Runner
from trtsmith.verification.cases import Case

T = TypeVar("T")

_ROUNDS, _RUNS = 5, 30
_TIMED = ("opt", "min", "max", "listed", "saved")


def timed_cases(compiler: Compiler) -> list[Case]:
    """Return a call of each shape that matters, the optimal one first."""
    cases, idle = compiler.model.reference.cases, compiler.idle_minima
    return [c for c in cases if c.label in _TIMED and (c.label != "min" or c.shapes not in idle)]


class Clock:
    """All that reads the time here, so that a test can decide what is fast."""

    now = staticmethod(time.monotonic)
    _turn = threading.Lock()  # Engines compile side by side, and are timed one at a time.

    def __init__(self) -> None:
        self._ready: dict[tuple[str, Case], Plan] = {}

    def device_seconds(self, compiler: Compiler, engine: Outcome, runs: int) -> list[list[float]]:
        """Time the engine's runs at each shape that matters."""
        cases = timed_cases(compiler)

        def timed(runner: Runner, case: Case) -> list[float]:
            with self._turn:
                return runner._device_seconds(case.inputs, runs)

        def timed_apart(plan: Plan, case: Case) -> list[float]:
            try:
                with compiler.builder.load(plan) as running:
                    running(case.inputs)  # RTX compiles.
                    return timed(running, case)
            finally:
                plan.delete()

        if engine.built is None:
            return self._apart(compiler, engine.graph, engine.recipe, timed_apart, compiler.width)
        with compiler.loaded(engine.plan) as pool:
            side_by_side(lambda case: pool(case.inputs), cases, pool._side_by_side)  # RTX compiles.
            return [timed(pool, case) for case in cases]

    def prepare(self, compiler: Compiler, graph: ir.Model, recipe: Recipe) -> None:
        """Build and compile what timing this recipe will need. That asks for no idle GPU."""
        engines = len(timed_cases(compiler)) + len(recipe.profiles) + len(recipe.exact_profiles)

        def compile_(plan: Plan, case: Case) -> None:
            self._ready[_key(recipe, case)] = plan
            with compiler.builder.load(plan) as running:
                if engines_that_fit(running.memory(), plan.size, compiler.largest_call) >= engines:
                    running(case.inputs)

        self._apart(compiler, graph, recipe, compile_, room_for_builders(graph))

    def _apart(
        self,
        compiler: Compiler,
        graph: ir.Model,
        recipe: Recipe,
        use: Callable[[Plan, Case], T],
        width: int,
    ) -> list[T]:
        """Build each shape's profile by itself. That is done side by side, unlike a whole plan."""

        def built_and_used(case: Case) -> T:
            ready = self._ready.pop(_key(recipe, case), None)
            return use(ready or build([recipe.profile_for(case.shapes)]), case)

        values, settings = compiler.model.values, vars(recipe.settings)
        with compiler.builder.building(graph, values, **settings) as build:
            return side_by_side(built_and_used, timed_cases(compiler), width)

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


def _key(recipe: Recipe, case: Case) -> tuple[str, Case]:
    """The same for all that give one plan for the case, whatever other profiles they have."""
    alone = replace(recipe, profiles=(recipe.profile_for(case.shapes),), exact_profiles=())
    return alone.key, case


def timing_of(compiler: Compiler, engine: Outcome, clock: Clock) -> Timing:
    by_case = clock.device_seconds(compiler, engine, (1 + _ROUNDS) * _RUNS)
    rounds = [
        statistics.geometric_mean(undisturbed(t[start : start + _RUNS]) for t in by_case)
        for start in range(_RUNS, (1 + _ROUNDS) * _RUNS, _RUNS)  # The first round only warms up.
    ]
    middle = statistics.median(rounds)
    usual = [undisturbed(times[_RUNS:]) for times in by_case]
    return Timing(middle * 1e3, (max(rounds) - min(rounds)) / middle, usual)
