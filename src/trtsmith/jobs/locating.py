"""Where a candidate that misses first departs from its source."""

import contextlib
import logging
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtsmith.cuda import find_gpu
from trtsmith.engine.builder import Builder
from trtsmith.engine.settings import Settings
from trtsmith.errors import TrtsmithError
from trtsmith.graph.images import ImageInputs
from trtsmith.graph.io import read_model
from trtsmith.graph.repairs import repaired
from trtsmith.graph.rewrites import apply_rewrites
from trtsmith.graph.tidy import tidy
from trtsmith.jobs.inputs import Inputs
from trtsmith.measure import locate
from trtsmith.measure.blame import blame
from trtsmith.measure.locate import Divergence
from trtsmith.measure.suite import Suite
from trtsmith.measure.verification import Verification
from trtsmith.precision.recipe import Recipe
from trtsmith.runtime.isolated import IsolatedEngine
from trtsmith.runtime.runner import Runner
from trtsmith.shapes import choose_profile
from trtsmith.sources.source import Source
from trtsmith.tensors import Arrays
from trtsmith.values import ranges_seen

log = logging.getLogger(__name__)


def first_divergence(
    source: Source, path: Path, runner: Runner, suite: Suite, verification: Verification
) -> Divergence:
    log.info("Locating the divergence")
    case, differences = suite.smallest_miss(verification)
    missed = [difference.name for difference in differences]
    inputs, tolerance = case.inputs, verification.tolerance
    try:
        if runner.is_engine:
            return _in_engine(source, runner, inputs, missed[0], tolerance)
        candidate = tidy(read_model(path))
        if source.framework:
            return blame(source.steps(inputs), candidate, inputs, tolerance)
        reference = tidy(source.graph(suite.profiles, None))
        return locate.scan(reference, candidate, inputs, missed, tolerance)
    except TrtsmithError as error:
        return Divergence(None, f"the search failed: {error}")


def _in_engine(
    source: Source, runner: Runner, inputs: Arrays, output: str, tolerance: float
) -> Divergence:
    with contextlib.ExitStack() as stack:
        manifest = runner.manifest
        if manifest is None or not (origin := _origin(source, manifest, stack)):
            return Divergence(
                None,
                "a plan cannot be looked into, so locating needs its manifest and the model that "
                "it was built from",
            )
        exporter = manifest["source"].get("exporter")
        exported = tidy(origin.graph(runner.profiles, exporter), runner.profiles)
        given = repaired(exported, runner.profiles)[0]
        reference = given if source.framework else tidy(source.graph(runner.profiles, None))
        shapes = {name: array.shape for name, array in inputs.items()}
        profile = runner.profiles[choose_profile(runner.profiles, shapes)]
        settings = Settings(
            flavour=manifest["tensorrt"]["flavour"], values=ranges_seen(runner.inputs, [inputs])
        )
        builder = stack.enter_context(Builder(settings, find_gpu()))

        def run(part: ir.Model) -> Arrays:
            with IsolatedEngine(builder.build(part, [profile]).path) as engine:
                return engine({spec.name: inputs[spec.name] for spec in engine.inputs})

        return locate.bisect(reference, _as_built(given, manifest), run, inputs, output, tolerance)


def _origin(source: Source, manifest: dict[str, Any], stack: contextlib.ExitStack) -> Source | None:
    """The model that the engine was built from, which may not be the one that it is held to.

    A manifest may name a factory, and no code is run on its word. So only ONNX files are opened.
    """
    stored = manifest["source"]
    if source.sha256 != stored["sha256"]:
        if Path(stored["path"]).suffix.lower() != ".onnx" or not Path(stored["path"]).is_file():
            return None
        opened = Inputs().as_built(manifest).open(stored["path"], ImageInputs.of(manifest))
        source = stack.enter_context(opened)
    return source if source.sha256 == stored["sha256"] else None


def _as_built(model: ir.Model, manifest: dict[str, Any]) -> ir.Model:
    stored = (manifest["recipe"][key] for key in ("wide", "unquantised", "ranges", "fp16_io"))
    recipe = Recipe(manifest["precision"], *stored)
    return apply_rewrites(recipe.apply(recipe.prepare(model)), manifest["rewrites"])[0]
