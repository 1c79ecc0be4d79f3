"""Holds an engine's layers to their rooflines, tries other forms, and confirms on the whole."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from trtsmith.core.shapes import Profile, exact_profile
from trtsmith.core.side_by_side import side_by_side
from trtsmith.errors import TrtsmithError
from trtsmith.formats.records import Trial
from trtsmith.graph.describe import precision_of
from trtsmith.graph.names import MARK
from trtsmith.optimize.compiler import CompiledEngine, Compiler
from trtsmith.optimize.miscompiles.parts import Part
from trtsmith.optimize.miscompiles.workbench import Workbench
from trtsmith.optimize.precision import Fitted
from trtsmith.optimize.speed.clock import Clock, Timing, timed_cases, timing_of
from trtsmith.optimize.speed.forms import fastest_forms
from trtsmith.optimize.speed.roofline import work_of
from trtsmith.optimize.variants import Variant, edited
from trtsmith.passes.rewrites import NOT_BY_LAYER

log = logging.getLogger(__name__)

_OTHER_FORMS = "per-layer tuning"
_FORMED, _UNWRITTEN = "the fastest rewrite of each layer", "no rewrites"
_GENERAL = "without the exact profiles that gain nothing"
_SPENT = "not tried: the time budget was spent"
_FOR_FORMS = 0.4  # Of the time. The engine that has the winners is built in the rest.
_LEAST_GAIN = 0.02  # Of an exact profile, which costs bytes and compiling.


@dataclass
class _Rivals:
    """Variants of one engine. They are made side by side, so that none waits for the forms."""

    compiler: Compiler
    start: CompiledEngine
    clock: Clock
    trials: list[Trial] = field(default_factory=list)  # Of the forms.
    found: dict[str, tuple[CompiledEngine, Timing] | str] = field(default_factory=dict)

    def make(self, seconds: float) -> None:
        """Fill `found` with each engine and its time, or with the reason why there is none."""
        compiler, variant = self.compiler, self.start.variant
        deadline = time.monotonic() + seconds
        others = {_UNWRITTEN: _plain(variant)} if self.start.rewrites else {}
        if len(self.start.plan.profiles) > len(compiler.model.reference.profiles):
            others[_GENERAL] = replace(variant, exact=False)
        self.found |= dict.fromkeys([_FORMED, *others], _SPENT)
        with (
            compiler.workbench(variant, _FOR_FORMS * seconds) as bench,
            contextlib.suppress(TimeoutError),
        ):
            jobs: list[Callable[[], None]] = [functools.partial(self._add_formed, bench)]
            jobs += (functools.partial(self.add, *each) for each in others.items())
            # A builder that times its kernels must have the GPU to itself.
            width = bench.width if compiler.builder.toolchain.compiles_at_run_time else 1
            side_by_side(lambda job: job(), jobs, width, deadline)

    def add(self, option: str, variant: Variant) -> None:
        log.info("Tuning: %s", option)
        try:
            engine = self.compiler.build_unchecked(self.start, variant)
            self.found[option] = engine, timing_of(self.compiler, engine, self.clock)
        except TrtsmithError as error:
            self.found[option] = str(error)

    def _add_formed(self, bench: Workbench) -> None:
        try:
            forms, self.trials = _forms(self.compiler, self.start, self.clock, bench)
        except TrtsmithError as error:
            forms, self.trials = {}, [Trial(_OTHER_FORMS, False, str(error))]
        formed = replace(self.start.variant, forms=forms)
        if edited(self.start.typed, formed)[1] != self.start.rewrites:
            self.add(_FORMED, formed)
        else:
            del self.found[_FORMED]

    def fastest(self, start_time: Timing) -> tuple[CompiledEngine, list[Trial]]:
        """Return the fastest that verifies, of `start` and those found, and what became of each."""
        best, best_time, trials = self.start, start_time, []
        for option, found in self.found.items():
            if isinstance(found, str):
                trials.append(Trial(option, False, found))
                continue
            engine, timing = found
            faster, words = timing.beats(best_time)
            try:
                if faster:  # Only a winner is worth a check.
                    best, best_time = self.compiler.checked(engine), timing
                trials.append(Trial(option, faster, words, timing.ms))
            except TrtsmithError as error:
                trials.append(Trial(option, False, str(error)))
        return best, trials


def tune_layers(
    compiler: Compiler, start: Fitted[CompiledEngine], clock: Clock, seconds: float
) -> Fitted[CompiledEngine]:
    """Return an engine that verifies and is no slower than `start`, or than its plain graph."""
    best, deadline = start.result, clock.now() + seconds
    if (each_build := compiler.build_seconds) > (1 - _FOR_FORMS) * seconds:
        return _too_slow(_OTHER_FORMS, compiler, start)
    first_time = timing_of(compiler, best, clock)
    rivals = _Rivals(compiler, best, clock)
    rivals.make(deadline - clock.now())
    general = rivals.found.pop(_GENERAL, None)
    best, of_rivals = rivals.fastest(first_time)
    trials = [*start.trials, *rivals.trials, *of_rivals]
    if isinstance(general, str):
        trials.append(Trial(_GENERAL, False, general))
    elif general:
        idle = _idle_profiles(compiler, start.result, first_time, general[1])
        ready = general[0] if best is start.result else None
        best, trial = _without(idle, compiler, best, ready, clock.now() + each_build <= deadline)
        trials.append(trial)
    return replace(start, result=best, trials=tuple(trials))


def no_slower_than_plain(
    compiler: Compiler, start: Fitted[CompiledEngine], clock: Clock, seconds: float
) -> Fitted[CompiledEngine]:
    """Take the engine with no rewrites in place of `start`, if it is faster and verifies."""
    best = start.result
    if not best.rewrites:
        return start
    if compiler.build_seconds > seconds:
        return _too_slow(_UNWRITTEN, compiler, start)
    rivals = _Rivals(compiler, best, clock, found={_UNWRITTEN: _SPENT})
    add = functools.partial(rivals.add, _UNWRITTEN)
    with contextlib.suppress(TimeoutError):
        side_by_side(add, [_plain(best.variant)], 1, time.monotonic() + seconds)
    best, trials = rivals.fastest(timing_of(compiler, best, clock))
    return replace(start, result=best, trials=(*start.trials, *trials))


def _too_slow(
    option: str, compiler: Compiler, start: Fitted[CompiledEngine]
) -> Fitted[CompiledEngine]:
    seconds = compiler.build_seconds
    why = f"not tried: each engine takes {seconds:.0f} s to build. See --layer-seconds"
    return replace(start, trials=(*start.trials, Trial(option, False, why)))


def _plain(variant: Variant) -> Variant:
    return replace(variant, rewrites=(), forms={})


def _forms(
    compiler: Compiler, engine: CompiledEngine, clock: Clock, bench: Workbench
) -> tuple[dict[str, str], list[Trial]]:
    log.info("Profiling the engine's layers")
    case = timed_cases(compiler)[0]
    work, precision = work_of(compiler.model.graph, case.shapes), precision_of(engine.typed)
    layers, limits = clock.layer_seconds(compiler, engine, case), clock.limits(compiler)
    room = {
        name: taken - (limits.seconds(nodes, work, precision) or 0)
        for nodes, _, taken in layers
        for name in nodes
    }
    whole = Part(engine.typed, exact_profile(case.shapes), case.inputs)
    gpu, total = compiler.builder.gpu, sum(taken for *_, taken in layers)
    machine = f"{gpu and gpu.name} {compiler.builder.toolchain.title} {engine.variant.settings}"
    by_layer = (rule for rule in reversed(engine.rewrites) if rule not in NOT_BY_LAYER)
    usual = {name.partition(MARK)[0]: rule for rule in by_layer for name in engine.rewrites[rule]}
    return fastest_forms(whole, usual, room, total, bench, machine, clock.part_seconds)


def _idle_profiles(
    compiler: Compiler, engine: CompiledEngine, timing: Timing, general: Timing
) -> tuple[Profile, ...]:
    """List the exact profiles at whose shape the range's own runs as fast."""
    exact = engine.plan.profiles[len(compiler.model.reference.profiles) :]
    times = zip(timed_cases(compiler), timing.by_case, general.by_case, strict=True)
    return tuple(
        profile
        for case, with_it, without in times
        if (profile := exact_profile(case.shapes)) in exact
        and with_it > (1 - _LEAST_GAIN) * without
    )


def _without(
    idle: tuple[Profile, ...],
    compiler: Compiler,
    engine: CompiledEngine,
    general: CompiledEngine | None,
    may_build: bool,
) -> tuple[CompiledEngine, Trial]:
    """Drop these profiles. `general` is the same engine with none, if that has been built."""
    exact = engine.plan.profiles[len(compiler.model.reference.profiles) :]
    if not (idle := tuple(profile for profile in exact if profile in idle)):
        return engine, Trial(_GENERAL, False, "each of them gains")
    lighter = general if len(idle) == len(exact) else None
    if lighter is None and not may_build:
        return engine, Trial(_GENERAL, False, _SPENT)
    try:
        lighter = lighter or compiler.build_unchecked(engine, replace(engine.variant, idle=idle))
        return compiler.checked(lighter), Trial(_GENERAL, True, f"{len(idle)} of {len(exact)} go")
    except TrtsmithError as error:
        return engine, Trial(_GENERAL, False, str(error))
