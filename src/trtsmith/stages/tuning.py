"""Timing engines that all verify, and keeping the fastest: `--precision auto` and `--tune`."""

import dataclasses
import logging
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from trtsmith.compile.capability import refusal_of
from trtsmith.errors import ToleranceError, TrtsmithError
from trtsmith.graph.rewrites import RULES, apply_rewrites
from trtsmith.precision.kinds import CALIBRATED
from trtsmith.runtime.isolated import IsolatedEngine
from trtsmith.stages.compiling import Forge, Forged, Variant, exact_profiles
from trtsmith.stages.fitting import Candidate, passing_candidate
from trtsmith.stages.results import Trial

log = logging.getLogger(__name__)

TUNE_SECONDS = 300.0
_AUTO = ("fp16", "bf16", "int8", "fp8", "int8-weights", "fp32")
_ROUNDS, _RUNS = 5, 30
_LEAST_GAIN = 0.01


class Timing(NamedTuple):
    """The geometric mean of the device time at the shapes that matter."""

    ms: float
    noise: float  # The spread between rounds, as a share of `ms`.

    def beats(self, other: "Timing") -> tuple[bool, str]:
        gain, noise = 1 - self.ms / other.ms, max(self.noise, other.noise, _LEAST_GAIN)
        verdict = f"{abs(gain):.1%} {'faster' if gain > 0 else 'slower'}"
        return gain > noise, verdict + (f", within the noise of {noise:.1%}" * (abs(gain) <= noise))


def _time(forge: Forge, forged: Forged) -> Timing:
    cases = [case for case in forge.task.suite.cases if case.label not in ("between", "samples")]
    with IsolatedEngine(forged.plan.path, forge.builder.settings.plugins) as engine:
        by_case = [engine._device_seconds(case.inputs, (1 + _ROUNDS) * _RUNS) for case in cases]
    rounds = [
        statistics.geometric_mean(statistics.median(t[start : start + _RUNS]) for t in by_case)
        for start in range(_RUNS, (1 + _ROUNDS) * _RUNS, _RUNS)  # The first round only warms up.
    ]
    middle = statistics.median(rounds)
    return Timing(middle * 1e3, (max(rounds) - min(rounds)) / middle)


def _candidate(forge: Forge, precision: str) -> Candidate[Forged]:
    """The search for a quantised graph takes minutes, so TensorRT is asked first."""
    task = forge.task
    quantises_all = precision in CALIBRATED and not task.request.keep_wide
    if quantises_all and (refusal := refusal_of(forge.builder, task.model, precision)):
        raise refusal
    return passing_candidate(task, precision, forge)


def choose_precision(forge: Forge) -> tuple[Candidate[Forged], list[Trial]]:
    task = forge.task
    if task.request.precision != "auto":
        return _candidate(forge, task.request.precision), []
    timed = forge.builder.toolchain.runs_here
    found: list[tuple[Timing, Candidate[Forged]]] = []
    trials, failures = [], []
    for precision in _AUTO if timed else ("fp16", "fp32"):
        if precision in CALIBRATED and task.calibration is None:
            trials.append(Trial(precision, False, "not tried: it needs --data"))
            continue
        try:
            candidate = _candidate(forge, precision)
        except TrtsmithError as error:
            trials.append(Trial(precision, False, str(error)))
            failures.append(error)
            continue
        if not timed:
            reason = (
                "nothing was timed, as the engine cannot run here; "
                "chosen as the first of fp16 and fp32 that meets the tolerance"
            )
            return candidate, [*trials, Trial(precision, True, reason)]
        found.append((_time(forge, candidate.result), candidate))
    if not found:
        raise failures[-1]
    best_time, best = found[0]
    for timing, candidate in found[1:]:
        if timing.beats(best_time)[0]:
            best_time, best = timing, candidate
    for timing, candidate in found:
        reason = (
            "the fastest that meets the tolerance"
            if candidate is best
            else timing.beats(best_time)[1]
        )
        trials.append(
            Trial(candidate.lowering.recipe.precision, candidate is best, reason, timing.ms)
        )
    return best, trials


def tune(
    forge: Forge, start: Candidate[Forged], seconds: float
) -> tuple[Candidate[Forged], list[Trial]]:
    """Change one thing at a time, and keep it if it verifies and is faster beyond the noise."""
    deadline = time.monotonic() + seconds
    lowered, best = start.lowering.graph(), start.result
    best_time = _time(forge, best)
    trials = [Trial("the defaults", True, "the starting point", best_time.ms)]
    longest = 0.0
    for option, change in _changes(forge, lowered):
        began = time.monotonic()
        if began + longest > deadline:
            trials.append(Trial(option, False, "not tried: the time budget was spent"))
            continue
        log.info("Tuning: %s", option)
        try:
            forged = dataclasses.replace(forge, variant=change(best.variant))(lowered)
            if not forged.verification.passed:
                raise ToleranceError(forged.verification.first_miss())
            timing = _time(forge, forged)
            trials.append(Trial(option, *timing.beats(best_time), timing.ms))
            if trials[-1].kept:
                best, best_time = forged, timing
        except TrtsmithError as error:
            trials.append(Trial(option, False, str(error)))
        longest = max(longest, time.monotonic() - began)
    return Candidate(start.lowering, best), trials


def _changes(forge: Forge, lowered: ir.Model) -> Iterator[tuple[str, Callable[[Variant], Variant]]]:
    def setting(**values: int) -> Callable[[Variant], Variant]:
        return lambda v: dataclasses.replace(v, settings=v.settings | values)

    def toggle(rule: str) -> Callable[[Variant], Variant]:
        return lambda v: dataclasses.replace(v, rewrites=tuple({*v.rewrites} ^ {rule}))

    chosen = forge.variant.rewrites
    for rule in sorted(RULES, key=chosen.__contains__):
        if apply_rewrites(lowered, [rule])[1]:
            yield f"{'without' if rule in chosen else 'with'} {rule}", toggle(rule)
    if forge.builder.settings.optimization_level is None:
        yield "optimisation level 5", setting(optimization_level=5)
    for streams in (0, 4):
        yield f"{streams} auxiliary streams", setting(aux_streams=streams)
    if forge.exact_budget and exact_profiles(forge.task.profiles, forge.task.batches):
        yield "without exact profiles", lambda v: dataclasses.replace(v, exact=False)
