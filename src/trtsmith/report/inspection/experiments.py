"""Builds that change one thing, to measure what it costs in the plan."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from trtsmith.compile.builder import Builder
from trtsmith.core.shapes import Profile, resolve_profiles
from trtsmith.core.values import value_ranges
from trtsmith.errors import BuildError, InputError
from trtsmith.formats.options.commands import InspectSpec
from trtsmith.formats.options.groups import BuilderSettings
from trtsmith.formats.planfile import PlanFile
from trtsmith.formats.recipe import Recipe
from trtsmith.graph.describe import input_specs, precision_of
from trtsmith.passes.precision.typing import in_precision
from trtsmith.passes.rewrites import apply_rewrites
from trtsmith.prepare.replay import as_built, spec_as_built
from trtsmith.report.size.accounting import MEASURED, Remedy, best_first
from trtsmith.runtime.cuda import find_gpu

log = logging.getLogger(__name__)


def measure_remedies(
    plan: PlanFile, model: ir.Model | None, profiles: Sequence[Profile], spec: InspectSpec
) -> tuple[tuple[Remedy, ...], str]:
    """Build the engine again as it is. Return what each change saves from that, and a note."""
    if model is None:
        raise InputError("--experiments builds the engine again. Name its model with --source.")
    profiles, manifest = profiles or resolve_profiles(input_specs(model)), plan.manifest
    recipe = Recipe.of(manifest) if manifest else None
    settings = recipe.settings if recipe else BuilderSettings(tensorrt=plan.flavour)
    values = value_ranges(spec_as_built(spec, manifest).values, input_specs(model))
    given, remedies = as_built(model, recipe) if recipe else model, []
    with Builder(settings, find_gpu(), spec.plugins) as builder:
        base, title = builder.build(given, profiles, values).size, builder.toolchain.title

        def measure(action: str, graph: ir.Model, ranges: Sequence[Profile], **more: bool) -> None:
            log.info("Building once more: %s", action)
            try:
                built = builder.build(graph, ranges, values, **more)
            except BuildError:
                remedies.append(Remedy(f"{action}: {title} cannot here", None, MEASURED))
            else:
                built.path.unlink()
                remedies.append(Remedy(action, base - built.size, MEASURED))

        for index in range(1, len(profiles)):
            measure(f"Drop profile {index}", given, [*profiles[:index], *profiles[index + 1 :]])
        padded, changed = apply_rewrites(given, {"channel-padding": None})
        if changed:
            measure("Pad the first convolution's channels in the graph", padded, profiles)
        if recipe and recipe.rewrites:
            plain = as_built(model, replace(recipe, rewrites={}))
            measure("Leave out the speed rewrites", plain, profiles)
        if precision_of(given) == "fp32":
            measure("Use --precision fp16", in_precision("fp16", given), profiles)
        if builder.toolchain.flavour != "rtx":
            measure("Build without edge-mask tactics", given, profiles, edge_masks=False)
        measure("Keep the weights outside (--strip-weights)", given, profiles, strip_weights=True)
    note = f"Built again unchanged with {title}, the plan has {base:,} bytes."
    return best_first(remedies), f"{note} The savings are from that."
