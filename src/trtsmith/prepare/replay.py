"""Makes the graph that TensorRT was given again, from an engine's manifest and its source."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import onnx_ir as ir

from trtsmith.core import commands
from trtsmith.core.shapes import Profile
from trtsmith.errors import InputError
from trtsmith.formats.manifest import Manifest
from trtsmith.formats.options.groups import ModelOptions
from trtsmith.formats.recipe import Recipe
from trtsmith.frontends.sources.equivalents import unchanged_files
from trtsmith.frontends.sources.opening import (
    open_source,
    open_with_steps,
    recorded_batch,
    untraced,
)
from trtsmith.frontends.sources.source import Source
from trtsmith.graph.tidy import tidy
from trtsmith.passes.graphs import Graphs, lowered
from trtsmith.passes.repairs import repaired
from trtsmith.passes.repairs.narrow_floats import narrow_floats
from trtsmith.tasks.data.dataset import Dataset

Spec = TypeVar("Spec", bound=ModelOptions)


def spec_as_built(spec: Spec, manifest: Manifest | None) -> Spec:
    """Add an engine's cut, values and ONNX functions to a spec, where it gives no others."""
    if manifest is None:
        return spec
    values = manifest.values | dict(spec.values or {})
    operators = unchanged_files(manifest.operators) | dict(spec.operators or {})
    cut_at = spec.cut_at or manifest.cut_at
    return replace(spec, cut_at=cut_at, values=values, operators=operators or None)


def lacking_functions(source: Source, manifest: Manifest) -> str | None:
    """Say what the user must name again, before the build's graph can be made from the source."""
    lacking = [each for each in manifest.operators if each.name not in source.operators]
    flags = " ".join(f"--operator {commands.quote(f'{x.name}={x.function}')}" for x in lacking)
    return f"The engine was built with {flags}. Give that again." if lacking else None


def recorded_source(manifest: Manifest, plan: Path, stack: contextlib.ExitStack) -> Source | None:
    """Open the source if it is an unchanged ONNX file. No factory is run on a manifest's word."""
    path = manifest.locate(manifest.source.path, plan)
    if path.suffix.lower() != ".onnx" or not path.is_file():
        return None
    source = open_as_built(path, manifest, ModelOptions(), stack)
    whole = source.sha256 == manifest.source.sha256 and not lacking_functions(source, manifest)
    return source if whole else None


def open_as_built(
    model: Any,
    manifest: Manifest,
    spec: ModelOptions,
    stack: contextlib.ExitStack,
    data: Dataset | None = None,
) -> Source:
    profiles, batch = manifest.profiles, recorded_batch(manifest)
    spec = replace(spec_as_built(spec, manifest), shapes=profiles, batch=batch)
    widen = any(repair.name == narrow_floats.name for repair in manifest.repairs)
    if manifest.steps and manifest.steps.change_the_graph:
        return stack.enter_context(open_with_steps(model, spec, manifest.steps, widen))
    source = stack.enter_context(open_source(model, spec, data, manifest.uint8_images, None, widen))
    return untraced(source, profiles, batch)


def float_graph(
    source: Source, profiles: Sequence[Profile], exporter: str | None = None
) -> ir.Model:
    exporter = exporter if exporter in source.exporters else source.exporters[0]
    return repaired(tidy(source.export(profiles, exporter).model, profiles), profiles)[0]


def recorded_graph(source: Source, manifest: Manifest) -> ir.Model:
    """Return the float graph that the build had, with the same nodes lowered."""
    if lacking := lacking_functions(source, manifest):
        raise InputError(lacking)
    graph = float_graph(source, manifest.profiles, manifest.source.exporter)
    return lowered(graph, Recipe.of(manifest))


def as_built(model: ir.Model, recipe: Recipe) -> ir.Model:
    return Graphs(model).final(recipe)[0]
