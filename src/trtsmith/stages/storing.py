"""Stores a few inputs with the source's outputs, so that the engine can be verified by itself."""

import logging
from dataclasses import replace
from pathlib import Path

from trtsmith.core.shapes import spell
from trtsmith.core.units import size_in_words
from trtsmith.errors import InputError
from trtsmith.graph.describe import output_specs
from trtsmith.onnx_runtime.runner import OnnxRunner
from trtsmith.stages.compiling import CompiledEngine, Compiler
from trtsmith.stages.recording import record_reference
from trtsmith.stages.sampling import Samples, UserData
from trtsmith.verification.reference import Reference
from trtsmith.verification.stored import MOST_BYTES, few_cases, write_samples

log = logging.getLogger(__name__)

_NONE_STORED = "No samples are stored, so `verify` needs the source."


def store_samples(compiler: Compiler, engine: CompiledEngine, path: Path) -> tuple[str, ...]:
    """Write the file if there is anything to put in it, and return what the user must know."""
    reference = compiler.model.reference
    if reference.real_samples and compiler.spec.store_samples == "noise":
        try:
            reference = _on_noise(compiler, engine)
        except InputError as error:
            return (f"{_NONE_STORED} Noise does not suit this model. {error}",)
    if not (cases := few_cases(reference)):
        return (f"{_NONE_STORED} Its smallest call takes over {size_in_words(MOST_BYTES)}.",)
    write_samples(reference, cases, path)
    if not reference.real_samples:
        return ()
    return (
        f"'{path.name}' holds some of your data, so that the engine can be verified without its "
        "source. --store-samples noise or none keeps your data out.",
    )


def _on_noise(compiler: Compiler, engine: CompiledEngine) -> Reference:
    """Record another reference. The types were fitted to the data, so they must hold here too."""
    model, spec = compiler.model, compiler.spec
    if spec.reference is not None:
        raise InputError("The saved outputs are only for your data.")
    log.info("Recording samples of noise")
    values = {name: spell(elements) for name, elements in engine.plan.values.items()}
    values = {**(spec.values or {}), **values}  # Their range may be the data's.
    spec = replace(spec, values=values, sizes=())
    graph, no_data = model.export.graph.model, Samples(UserData(None, None), ())
    reference = record_reference(
        model.export.source, model.reference.profiles, no_data, spec, graph, output_specs(graph)
    )
    runner, tolerance = OnnxRunner(engine.graph, literal=True), engine.verification.tolerance
    cases = few_cases(reference)
    if cases and not (found := reference.only(cases).check(runner, tolerance)).passed:
        raise InputError(found.first_miss())
    return reference
