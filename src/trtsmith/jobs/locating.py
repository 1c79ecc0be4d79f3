"""Where a candidate that misses first departs from its source."""

import logging
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtsmith.cuda import find_gpu
from trtsmith.engine.builder import Builder
from trtsmith.engine.settings import Settings
from trtsmith.errors import TrtsmithError
from trtsmith.graph.io import read_model
from trtsmith.graph.rewrites import apply_rewrites
from trtsmith.graph.tidy import tidy
from trtsmith.measure import locate
from trtsmith.measure.locate import Divergence
from trtsmith.measure.suite import Suite
from trtsmith.measure.verification import Verification
from trtsmith.precision.recipe import Recipe
from trtsmith.runtime.isolated import IsolatedEngine
from trtsmith.runtime.runner import Runner
from trtsmith.shapes import choose_profile
from trtsmith.sources import Source
from trtsmith.tensors import Arrays

log = logging.getLogger(__name__)


def first_divergence(
    source: Source, path: Path, runner: Runner, suite: Suite, verification: Verification
) -> Divergence:
    log.info("Locating the divergence")
    pairs = zip(suite.cases, verification.cases, strict=True)
    case, result = min((pair for pair in pairs if not pair[1].passed), key=lambda p: p[0].size)
    missed = [output.name for output in result.outputs if not output.passed]
    inputs, tolerance = case.inputs, verification.tolerance
    try:
        reference = tidy(source.model)
        if not runner.is_engine:
            return locate.scan(reference, tidy(read_model(path)), inputs, missed, tolerance)
        if (manifest := runner.manifest) is None or not (origin := _origin(source, manifest)):
            return Divergence(
                None,
                "a plan cannot be looked into, so locating needs its manifest and the model that "
                "it was built from",
            )
        graph = _graph_given_to_tensorrt(origin, runner, manifest)
        profile = runner.profiles[choose_profile(runner.profiles, case.shapes)]
        with Builder(Settings(flavour=manifest["tensorrt"]["flavour"]), find_gpu()) as builder:

            def run(part: ir.Model) -> Arrays:
                with IsolatedEngine(builder.build(part, [profile]).path) as engine:
                    return engine({spec.name: inputs[spec.name] for spec in engine.inputs})

            return locate.bisect(reference, graph, run, inputs, missed[0], tolerance)
    except TrtsmithError as error:
        return Divergence(None, f"the search failed: {error}")


def _origin(source: Source, manifest: dict[str, Any]) -> Source | None:
    """The model that the engine was built from, which may not be the one that it is held to."""
    if source.sha256 != manifest["source"]["sha256"]:
        if not Path(manifest["source"]["path"]).is_file():
            return None
        source = Source(manifest["source"]["path"], source.images)
    return source if source.sha256 == manifest["source"]["sha256"] else None


def _graph_given_to_tensorrt(origin: Source, engine: Runner, manifest: dict[str, Any]) -> ir.Model:
    stored = (manifest["recipe"][key] for key in ("wide", "unquantised", "ranges", "fp16_io"))
    recipe = Recipe(manifest["precision"], *stored)
    lowered = recipe.apply(recipe.prepare(tidy(origin.model, engine.profiles)))
    return apply_rewrites(lowered, manifest["rewrites"])[0]
