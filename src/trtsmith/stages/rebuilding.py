"""The graph that TensorRT was given, made again from an engine's manifest and its source."""

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtsmith.core.shapes import Profile, batched_inputs
from trtsmith.graph.rewrites import apply_rewrites
from trtsmith.graph.tidy import tidy
from trtsmith.precision.recipe import Recipe
from trtsmith.repairs import repaired
from trtsmith.sources.rebatched import untraced
from trtsmith.sources.source import Source
from trtsmith.stages.inputs import Inputs
from trtsmith.steps.pixel_inputs import ImageInputs


def recorded_source(
    manifest: dict[str, Any], profiles: Sequence[Profile], stack: contextlib.ExitStack
) -> Source | None:
    """A manifest may name a factory, and no code is run on its word. So only ONNX is opened."""
    path = Path(manifest["source"]["path"])
    if path.suffix.lower() != ".onnx" or not path.is_file():
        return None
    source = open_as_built(path, manifest, profiles, Inputs(), stack)
    return source if source.sha256 == manifest["source"]["sha256"] else None


def open_as_built(
    model: Any,
    manifest: dict[str, Any],
    profiles: Sequence[Profile],
    inputs: Inputs,
    stack: contextlib.ExitStack,
) -> Source:
    batch = next((profiles[0][name][0] for name in batched_inputs(profiles)), None)
    batch = batch if _was_rebatched(manifest) else None
    opened = dataclasses.replace(inputs.as_built(manifest), shapes=profiles, batch=batch)
    return untraced(stack.enter_context(opened.open(model, ImageInputs.of(manifest))), profiles)


def _was_rebatched(manifest: dict[str, Any]) -> bool:
    return "dynamic-batch" in str(manifest.get("repairs"))


def float_graph(source: Source, manifest: dict[str, Any], profiles: Sequence[Profile]) -> ir.Model:
    exporter = manifest["source"].get("exporter")
    exporter = exporter if exporter in source.exporters else source.exporters[0]
    return repaired(tidy(source.graph(profiles, exporter), profiles), profiles)[0]


def as_built(
    model: ir.Model, manifest: dict[str, Any], rewrites: Iterable[str] | None = None
) -> ir.Model:
    stored = (manifest["recipe"][key] for key in ("wide", "unquantised", "ranges", "fp16_io"))
    recipe = Recipe(manifest["precision"], *stored)
    chosen = manifest["rewrites"] if rewrites is None else rewrites
    return apply_rewrites(recipe.apply(recipe.prepare(model)), chosen)[0]
