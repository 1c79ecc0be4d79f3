"""Holds an engine's layers to their rooflines, tries other forms, and confirms on the whole."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from trtsmith.artifact.records import Trial
from trtsmith.core.shapes import exact_profile
from trtsmith.errors import TrtsmithError
from trtsmith.graph.describe import precision_of
from trtsmith.graph.rewrites import NOT_BY_LAYER
from trtsmith.miscompiles.parts import Part
from trtsmith.speed.forms import fastest_forms
from trtsmith.speed.roofline import work_of
from trtsmith.stages.clock import Clock, Timing, timed_cases, timing_of
from trtsmith.stages.compiling import CompiledEngine, Compiler
from trtsmith.stages.fitting import Fitted
from trtsmith.stages.variants import Variant, edited
from trtsmith.tensorrt.layers import MARK

log = logging.getLogger(__name__)

_OTHER_FORMS = "other forms of its layers"
_FOR_FORMS = 0.4  # Of the time. The rest is for the whole engines.
_LEAST_GAIN = 0.02  # Of an exact profile, which costs bytes and compiling.


def tune_layers(
    compiler: Compiler, start: Fitted[CompiledEngine], clock: Clock, seconds: float
) -> Fitted[CompiledEngine]:
    """Return an engine that verifies and is no slower than `start`, or than its plain graph."""
    best, trials, deadline = start.result, [*start.trials], clock.now() + seconds
    if (longest := compiler.build_seconds) > (1 - _FOR_FORMS) * seconds:
        why = f"not tried: each engine takes {longest:.0f} s to build. See --layer-seconds"
        return replace(start, trials=(*trials, Trial(_OTHER_FORMS, False, why)))
    try:
        forms, tried = _forms(compiler, best, clock, _FOR_FORMS * seconds)
    except TrtsmithError as error:
        forms, tried = {}, [Trial(_OTHER_FORMS, False, str(error))]
    trials += tried
    best_time = timing_of(compiler, best, clock)

    def changes() -> Iterator[tuple[str, Variant]]:
        formed = replace(best.variant, forms=forms)
        if edited(best.typed, formed)[1] != best.rewrites:
            yield "the fastest form of each layer", formed
        if best.rewrites:
            yield "no rewrites", replace(best.variant, rewrites=(), forms={})

    for option, variant in changes():
        if (began := clock.now()) + longest > deadline:
            trials.append(Trial(option, False, "not tried: the time budget was spent"))
            continue
        log.info("Tuning: %s", option)
        try:
            engine = compiler.build_unchecked(best, variant)
            timing = timing_of(compiler, engine, clock)
            faster, words = timing.beats(best_time)
            if faster:  # Only a winner is worth a check.
                engine = compiler.checked(engine)
                best, best_time = engine, timing
            trials.append(Trial(option, faster, words, timing.ms))
        except TrtsmithError as error:
            trials.append(Trial(option, False, str(error)))
        longest = max(longest, clock.now() - began)
    if clock.now() + longest <= deadline:
        best, tried = _without_idle_profiles(compiler, best, best_time, clock)
        trials += tried
    return replace(start, result=best, trials=tuple(trials))


def _forms(
    compiler: Compiler, engine: CompiledEngine, clock: Clock, seconds: float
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
    with compiler.workbench(engine.variant, seconds) as bench:
        return fastest_forms(whole, usual, room, total, bench, machine, clock.part_seconds)


def _without_idle_profiles(
    compiler: Compiler, engine: CompiledEngine, timing: Timing, clock: Clock
) -> tuple[CompiledEngine, list[Trial]]:
    """Drop each exact profile at whose shape the range's own runs as fast."""
    option, ranges = (
        "without the exact profiles that gain nothing",
        compiler.model.reference.profiles,
    )
    if not (exact := engine.plan.profiles[len(ranges) :]):
        return engine, []
    try:
        general = compiler.build_unchecked(engine, replace(engine.variant, exact=False))
        times = zip(timing.by_case, timing_of(compiler, general, clock).by_case, strict=True)
        idle = tuple(
            profile
            for case, (with_it, without) in zip(timed_cases(compiler), times, strict=True)
            if (profile := exact_profile(case.shapes)) in exact
            and with_it > (1 - _LEAST_GAIN) * without
        )
        if not idle:
            return engine, [Trial(option, False, "each of them gains")]
        if any(profile not in idle for profile in exact):
            general = compiler.build_unchecked(engine, replace(engine.variant, idle=idle))
        return compiler.checked(general), [Trial(option, True, f"{len(idle)} of {len(exact)} go")]
    except TrtsmithError as error:
        return engine, [Trial(option, False, str(error))]
