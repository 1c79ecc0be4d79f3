"""`--recipe`: makes an engine with the choices that a manifest records, and with no search."""

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from trtsmith.core.shapes import Profile
from trtsmith.core.tensors import some_names
from trtsmith.errors import InputError, ToleranceError
from trtsmith.formats.manifest import Manifest
from trtsmith.formats.options.commands import BuildSpec
from trtsmith.formats.options.precisions import CALIBRATED
from trtsmith.formats.recipe import Recipe
from trtsmith.formats.recipe_options import SEARCH_AGAIN, recorded_keywords
from trtsmith.formats.records import Types
from trtsmith.optimize.compiler import Compiler
from trtsmith.optimize.driver import Driver
from trtsmith.optimize.outcome import Fitted
from trtsmith.optimize.proposers.profiles import FewerProfiles
from trtsmith.passes.precision.arithmetic import Arithmetic
from trtsmith.passes.precision.quantise import activations
from trtsmith.prepare.samples import Samples
from trtsmith.prepare.steps import recorded_steps


def replay(driver: Driver, manifest: Manifest, samples: Samples) -> Fitted:
    """Build and verify one engine. If it misses, nothing else is tried."""
    compiler, model, stored = driver.compiler, driver.model, Recipe.of(manifest)
    _require_labels(compiler, manifest)
    floats, _ = driver.graphs.in_floats(stored.types.precision)
    _require_nodes(floats, stored.types)
    recipe = replace(
        compiler.default_recipe(stored.types),  # With the caller's ranges and settings.
        rewrites=stored.rewrites,
        workarounds=stored.workarounds,
        exact_profiles=_exact_profiles(compiler, manifest),
    )
    applied, mender = driver.graphs.final(recipe)[1], FewerProfiles()
    _require_fit([name for name, at in recipe.rewrites.items() if applied.rewrites.get(name) != at])
    _require_fit([each.nodes[0] for each in recipe.workarounds if each not in applied.workarounds])
    outcome = driver.search(recipe, [mender])
    if outcome.miss:
        raise ToleranceError(f"{outcome.miss.first_miss()} {SEARCH_AGAIN}", outcome.miss)
    work = Arithmetic(floats, stored.types.precision, model.reference, model.runnable)
    notes = *_notes(compiler, manifest, samples), *mender.notes(outcome.recipe)
    return Fitted(outcome, work.mix(outcome.recipe), notes)


def _require_nodes(graph: ir.Model, types: Types) -> None:
    names, floating = {str(n.name) for n in graph.graph.all_nodes()}, types.wide | types.unquantised
    _require_fit([name for name in floating if name not in names])
    if types.precision in CALIBRATED:
        _require_fit([name for name in activations(graph, floating) if name not in types.ranges])


def _exact_profiles(compiler: Compiler, manifest: Manifest) -> tuple[Profile, ...]:
    """Take those that the recipe kept, unless this build asks for others."""
    spec, recorded = compiler.spec, recorded_keywords(manifest)
    asked = BuildSpec(**{k: recorded[k] for k in recorded.keys() & {"batches", "exact_budget"}})
    same = (spec.batches, spec.exact_budget) == (asked.batches, asked.exact_budget)
    same &= manifest.profiles == tuple(compiler.model.reference.profiles)
    return tuple(p for p in compiler.exact_profiles if not same or p in manifest.exact_profiles)


def _require_fit(misfits: list[str]) -> None:
    if misfits:
        raise InputError(
            f"The recipe does not fit this model's graph, at {some_names(misfits)}. {SEARCH_AGAIN}"
        )


def _require_labels(compiler: Compiler, manifest: Manifest) -> None:
    """A list of names is in no recorded command. Other weights may bring other names."""
    model, spec = compiler.model, compiler.spec
    steps = recorded_steps(model.export.source, model.reference.profiles, spec, spec.for_files)
    before, now = (each.labels if each else () for each in (manifest.steps, steps))
    same_model = manifest.source.sha256 == model.export.source.sha256
    if before and now != before and not spec.labels and (same_model or not now):
        raise InputError("The recipe's engine was given the names of its classes. Give --labels.")


def _notes(compiler: Compiler, manifest: Manifest, samples: Samples) -> Iterator[str]:
    yield "Built from a recipe, with no search."
    if manifest.source.sha256 != compiler.model.export.source.sha256:
        yield "The recipe was made for other weights, or for another model."
    if manifest.recipe.precision not in CALIBRATED:
        return
    yield "The ranges of the activations are the recipe's. Nothing was calibrated."
    if compiler.spec.calibrate_on_noise and "--data" not in manifest.command:
        yield "They were calibrated on noise, so they may be far from those of real inputs."
    elif samples.split and not samples.split.held_out:
        yield "If they came from these same samples, that flatters the error."
