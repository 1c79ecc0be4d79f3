"""Stores a few inputs with the source's outputs, so that the engine can be verified by itself."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trtsmith.core.shapes import admits, spell
from trtsmith.core.units import size_in_words
from trtsmith.errors import ExecutionError, InputError
from trtsmith.formats.options.criteria import EVERY_OUTPUT, Criteria
from trtsmith.graph.describe import output_specs
from trtsmith.optimize.compiler import Compiler
from trtsmith.optimize.outcome import Fitted, Outcome
from trtsmith.prepare.reference import record_reference
from trtsmith.prepare.samples import Samples, UserData
from trtsmith.runtime.runner import Runner
from trtsmith.tasks.data.noise import Noise
from trtsmith.verification.cases import Case
from trtsmith.verification.reference import Reference
from trtsmith.verification.results import Verification
from trtsmith.verification.stored import MOST_BYTES, StoredSamples, few_cases, write_samples

log = logging.getLogger(__name__)

_NONE_STORED = "No samples are stored, so `verify` needs the source."
_MOST_TOLERANCE = 0.25
_LEAST_ROOM, _MOST_ROOM = 1.5, 3  # Between the error that noise gave and its tolerance.


def store_samples(compiler: Compiler, fitted: Fitted, path: Path) -> tuple[str, ...]:
    """Write the file if there is anything to put in it, and return what the user must know."""
    engine, precision, tolerance = fitted.outcome, fitted.outcome.recipe.types.precision, None
    reference = compiler.model.reference.in_precision(precision)
    excused: list[str] = []
    try:
        if reference.real_samples and compiler.spec.store_samples == "noise":
            reference = _on_noise(compiler, engine).in_precision(precision)
            with contextlib.closing(compiler.runner(engine)) as runner:
                is_brief = not (runner.is_engine or compiler.model.bounds)
                tried = {
                    _unrepeated(case, reference) if is_brief else case: case
                    for case in few_cases(reference)
                }
                ran = _runnable([*tried], runner)
                if cases := [tried[each] for each in ran]:
                    tolerance = _own_tolerance(reference.only(ran), runner, fitted.verification)
        else:
            cases = few_cases(reference)
            if cases and (excused := _judged_by_their_task(fitted.verification, reference)):
                with contextlib.closing(compiler.runner(engine)) as runner:
                    tolerance = _own_tolerance(reference.only(cases), runner, fitted.verification)
    except (ExecutionError, InputError) as error:
        if compiler.spec.store_samples != "noise":
            return (f"{_NONE_STORED} They are checked by their error alone. {error}",)
        return (
            f"{_NONE_STORED} Noise does not suit this model. {error} With --store-samples data, "
            "the engine is shipped with some of your samples.",
        )
    if not cases:
        return (f"{_NONE_STORED} Its smallest call takes over {size_in_words(MOST_BYTES)}.",)
    write_samples(StoredSamples(reference, tolerance, excused), cases, path)
    return (f"'{path.name}' holds some of your data.",) if reference.real_samples else ()


def _on_noise(compiler: Compiler, engine: Outcome) -> Reference:
    log.info("Recording samples of noise")
    model, spec = compiler.model, compiler.spec
    source, graph = model.export.source, model.export.graph.model
    values = {name: spell(elements) for name, elements in engine.plan.values.items()}
    values = {**(spec.values or {}), **values}  # Their range may be the data's.
    real = [call.inputs for call in model.reference.outputs.calls]
    noise = record_reference(
        source,
        model.reference.profiles,
        Samples(UserData(None, None), ()),
        replace(spec, values=values, sizes=()),
        graph,
        output_specs(graph),
        cache=spec.cache,
        to_store=Noise(source.inputs, graph, like=real),
    )
    if compiler.builder.shares_memory:
        source.unload()
    return replace(noise, partial=True)


def _unrepeated(case: Case, reference: Reference) -> Case:
    """Spare the CPU the copies of samples that fill a large batch."""
    few = replace(case, parts=list(dict.fromkeys(case.parts)))
    fits = any(admits(profile, few.shapes) for profile in reference.profiles)
    return few if case.for_engines and fits else case


def _runnable(cases: Sequence[Case], result: Runner) -> list[Case]:
    """Leave out the noise that needs more room than the result has, as `--bound` may set it."""
    kept, failure = list[Case](), None
    for case in cases:
        try:
            result(case.inputs)
            kept.append(case)
        except ExecutionError as error:
            failure = error
    if failure and not kept:
        raise failure
    return kept


def _judged_by_their_task(found: Verification, reference: Reference) -> list[str]:
    """Name the outputs whose stated task took the tolerance's place. Samples store no task."""
    stated = reference.outputs.stated.keys() - reference.outputs.criteria.metrics.keys()
    return [o.name for o in found.by_output() if o.name in stated and o.tolerance is None]


def _own_tolerance(noise: Reference, result: Runner, on_data: Verification) -> float | None:
    """Return a tolerance that leaves noise as much room as the data had, if it needs its own.

    The types were fitted to the data, and a metric means little on noise.
    """
    room = min(max(1 / max(on_data._excess, 1e-9), _LEAST_ROOM), _MOST_ROOM)

    def check(tolerance: float) -> Verification:
        return noise.judged_by(Criteria({EVERY_OUTPUT: tolerance})).check(result, tolerance, True)

    if not (noise.outputs.criteria.metrics or _judged_by_their_task(on_data, noise)):
        found = noise.check(result, on_data.tolerance, quiet=True)
        if found.passed and found._excess * room <= 1:
            return None
    if not (found := check(_MOST_TOLERANCE)).passed:
        raise InputError(found.first_miss())
    tolerance = max(_MOST_TOLERANCE * found._excess * room, on_data.tolerance)
    while tolerance < _MOST_TOLERANCE and check(tolerance)._excess * room > 1.01:
        tolerance *= 1.5  # Some limits grow more slowly than the tolerance.
    return float(f"{min(tolerance, _MOST_TOLERANCE):.2g}")
