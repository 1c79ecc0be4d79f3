"""Times engines that all verify, and keeps the fastest: `--precision auto` and `--tune`."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from trtsmith.compile.capability import refusal_of
from trtsmith.compile.narrow_parsing import rejected_when_narrow
from trtsmith.compile.parser_gaps import wide_nodes
from trtsmith.core.shapes import corner
from trtsmith.errors import BuildError, ToleranceError, TrtsmithError
from trtsmith.formats.options.precisions import CALIBRATED
from trtsmith.formats.records import Trial
from trtsmith.optimize.compiler import CompiledEngine, Compiler
from trtsmith.optimize.precision import Fitted, fit_precision
from trtsmith.optimize.speed.clock import Clock, Timing, timing_of
from trtsmith.optimize.speed.layer_tuning import no_slower_than_plain, tune_layers
from trtsmith.optimize.speed.roofline import work_of
from trtsmith.optimize.variants import Variant, edited
from trtsmith.passes.precision.calibration import Calibration
from trtsmith.passes.rewrites import RULES, TIMED_ONLY, apply_rewrites
from trtsmith.runtime.tensorrt.messages import ParseError

log = logging.getLogger(__name__)

_AUTO = ("fp16", "bf16", "int8", "fp8", "int8-weights", "fp32")
_FOR_LAYERS = 0.4  # The share of its time that `--tune` gives to forms of layers.
_PLAIN_SECONDS, _LEAST_OPERATIONS = 60, 50_000_000

Change = Callable[[Variant], Variant]


def _fit(
    compiler: Compiler, calibration: Calibration | None, precision: str
) -> Fitted[CompiledEngine]:
    """Fit one precision. The search for a quantised graph is slow, so TensorRT is asked first."""
    model, spec = compiler.model, compiler.spec
    quantises_all = precision in CALIBRATED and not spec.keep_wide
    if quantises_all and (refusal := refusal_of(compiler.builder, model.graph, precision)):
        raise refusal

    def builds(typed: ir.Model) -> bool:
        graph = edited(typed, compiler.default_variant)[0]
        try:
            compiler.builder.build(graph, model.reference.profiles, model.values).delete()
        except BuildError:
            return False
        return True

    wide = wide_nodes(model.graph, compiler.builder.toolchain.parser_version, precision)
    try:
        return fit_precision(model, calibration, spec, precision, compiler.compile, wide, builds)
    except ParseError:
        if not (rejected := rejected_when_narrow(compiler.builder, model.graph, precision)):
            raise
    wide |= rejected
    return fit_precision(model, calibration, spec, precision, compiler.compile, wide, builds)


def fit_and_compile(
    compiler: Compiler, calibration: Calibration | None, clock: Clock | None
) -> Fitted[CompiledEngine]:
    """Make an engine of the spec's precision, or for `auto` of the fastest that passes.

    There is no `clock` where engines cannot run.
    """
    if compiler.spec.precision != "auto":
        return _fit(compiler, calibration, compiler.spec.precision)
    found: list[tuple[Timing, Fitted[CompiledEngine]]] = []
    trials, failures = [], []
    for precision in _AUTO if clock else ("fp16", "fp32"):
        if precision in CALIBRATED and calibration is None:
            trials.append(Trial(precision, False, "not tried: it needs --data"))
            continue
        try:
            fitted = _fit(compiler, calibration, precision)
        except TrtsmithError as error:
            trials.append(Trial(precision, False, str(error)))
            failures.append(error)
            continue
        if not clock:
            reason = (
                "nothing was timed, as the engine cannot run here; "
                "chosen as the first of fp16 and fp32 that meets the tolerance"
            )
            return replace(fitted, trials=(*trials, Trial(precision, True, reason)))
        found.append((timing_of(compiler, fitted.result, clock), fitted))
    if not found:
        raise failures[-1]
    best_time, best = found[0]
    for timing, fitted in found[1:]:
        if timing.beats(best_time)[0]:
            best_time, best = timing, fitted
    for timing, fitted in found:
        kept = fitted is best
        reason = "the fastest that meets the tolerance" if kept else timing.beats(best_time)[1]
        trials.append(Trial(fitted.recipe.precision, kept, reason, timing.ms))
    return replace(best, trials=tuple(trials))


def speed_up(
    compiler: Compiler, start: Fitted[CompiledEngine], clock: Clock
) -> Fitted[CompiledEngine]:
    """Tune if asked to. Otherwise, only make sure that the rewrites gain."""
    spec, began = compiler.spec, clock.now()
    usual = _FOR_LAYERS * spec.tune_seconds if spec.tune else None
    if seconds := usual if spec.layer_seconds is None else spec.layer_seconds:
        start = tune_layers(compiler, start, clock, seconds)
    elif seconds is None and _worth_timing(compiler):
        start = no_slower_than_plain(compiler, start, clock, _PLAIN_SECONDS)
    return tune(compiler, start, clock, clock.now() - began) if spec.tune else start


def _worth_timing(compiler: Compiler) -> bool:
    """A model may be too small to gain, and one for a DLA may not run on the GPU."""
    work = work_of(compiler.model.graph, corner(compiler.model.reference.profiles[0], "max"))
    large = sum(each.operations for each in work.values()) >= _LEAST_OPERATIONS
    return large and compiler.spec.dla is None


def tune(
    compiler: Compiler, start: Fitted[CompiledEngine], clock: Clock, spent: float = 0
) -> Fitted[CompiledEngine]:
    """Change one thing at a time, and keep it if it verifies and is faster beyond the noise."""
    deadline, longest, best = clock.now() + compiler.spec.tune_seconds - spent, 0.0, start.result
    best_time = timing_of(compiler, best, clock)
    trials = [*start.trials, Trial("the defaults", True, "the starting point", best_time.ms)]
    for option, change in _changes(compiler, start.result):
        if (began := clock.now()) + longest > deadline:
            trials.append(Trial(option, False, "not tried: the time budget was spent"))
            continue
        log.info("Tuning: %s", option)
        try:
            engine = compiler.build_and_check(best.typed, change(best.variant))
            if not engine.verification.passed:
                raise ToleranceError(engine.verification.first_miss())
            timing = timing_of(compiler, engine, clock)
            trials.append(Trial(option, *timing.beats(best_time), timing.ms))
            if trials[-1].kept:
                best, best_time = engine, timing
        except TrtsmithError as error:
            trials.append(Trial(option, False, str(error)))
        longest = max(longest, clock.now() - began)
    return replace(start, result=best, trials=tuple(trials))


def _changes(compiler: Compiler, start: CompiledEngine) -> Iterator[tuple[str, Change]]:
    def setting(**values: Any) -> Change:
        return lambda v: replace(v, settings=replace(v.settings, **values))

    def toggle(rule: str) -> Change:
        return lambda v: replace(v, rewrites=tuple({*v.rewrites} ^ {rule}))

    chosen = start.variant.rewrites
    for rule in sorted(RULES, key=chosen.__contains__):
        changed = apply_rewrites(start.typed, [rule])[1].get(rule, ())
        if rule not in TIMED_ONLY and any(name not in start.variant.forms for name in changed):
            yield f"{'without' if rule in chosen else 'with'} {rule}", toggle(rule)
    if compiler.spec.optimization_level is None:
        yield "optimization level 5", setting(optimization_level=5)
    for streams in (0, 4) if compiler.spec.aux_streams is None else ():
        yield f"{streams} auxiliary streams", setting(aux_streams=streams)
    if compiler.exact_profiles:
        yield "without exact profiles", lambda v: replace(v, exact=False)
