"""`--recipe`: makes an engine with the choices that a manifest records, and with no search."""

from collections.abc import Iterator

import onnx_ir as ir

from trtsmith.core.shapes import Profile
from trtsmith.core.tensors import some_names
from trtsmith.errors import InputError, ToleranceError
from trtsmith.formats.manifest import Manifest
from trtsmith.formats.options.commands import BuildSpec
from trtsmith.formats.options.precisions import CALIBRATED
from trtsmith.formats.recipe import SEARCH_AGAIN, recorded_keywords
from trtsmith.optimize.compiler import CompiledEngine, Compiler
from trtsmith.optimize.precision import Fitted
from trtsmith.optimize.variants import Variant, edited
from trtsmith.passes.precision.fitting import PrecisionSearch
from trtsmith.passes.precision.quantise import activations
from trtsmith.passes.precision.recipe import Recipe
from trtsmith.prepare.samples import Samples
from trtsmith.prepare.steps import recorded_steps


def replay(compiler: Compiler, manifest: Manifest, samples: Samples) -> Fitted[CompiledEngine]:
    """Build and verify one engine. If it misses, nothing else is tried."""
    model, spec, recipe = compiler.model, compiler.spec, Recipe(**vars(manifest.recipe))
    _require_labels(compiler, manifest)
    typed, idle = _typed(model.graph, recipe), _idle_profiles(compiler, manifest)
    rewrites, workarounds = manifest.rewrites, manifest.workarounds
    variant = Variant(rewrites, compiler.builder.settings, workarounds=workarounds, idle=idle)
    _, rewritten, applied = edited(typed, variant)
    _require_fit([rule for rule in rewrites if rewritten.get(rule) != rewrites[rule]])
    _require_fit([each.fault_at for each in workarounds if each not in applied.workarounds])
    engine = compiler.build_and_check(typed, variant)
    if not (found := engine.verification).passed:
        raise ToleranceError(f"{found.first_miss()} {SEARCH_AGAIN}", found)
    account = PrecisionSearch(
        model.graph, recipe.precision, model.reference, spec, None, model.runnable, {}
    )
    account.recipe = recipe
    return Fitted(recipe, account.mix(), engine, tuple(_notes(compiler, manifest, samples)))


def _typed(graph: ir.Model, recipe: Recipe) -> ir.Model:
    prepared = recipe.prepare(graph)
    names = {str(node.name) for node in prepared.graph.all_nodes()}
    _require_fit([name for name in recipe.wide | recipe.unquantised if name not in names])
    if recipe.precision in CALIBRATED:
        needed = activations(prepared, recipe.wide | recipe.unquantised)
        _require_fit([name for name in needed if name not in recipe.ranges])
    return recipe.apply(prepared)


def _idle_profiles(compiler: Compiler, manifest: Manifest) -> tuple[Profile, ...]:
    """List the exact profiles that the recipe dropped, unless this build asks for others."""
    spec, recorded = compiler.spec, recorded_keywords(manifest)
    asked = BuildSpec(**{k: recorded[k] for k in recorded.keys() & {"batches", "exact_budget"}})
    same = (spec.batches, spec.exact_budget) == (asked.batches, asked.exact_budget)
    if not same or manifest.profiles != tuple(compiler.model.reference.profiles):
        return ()
    return tuple(each for each in compiler.exact_profiles if each not in manifest.exact_profiles)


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
