"""Where a candidate that misses first departs from its source."""

import contextlib
import logging
from pathlib import Path

import onnx_ir as ir

from trtsmith.compile.builder import Builder
from trtsmith.compile.settings import Settings
from trtsmith.core.arrays import Arrays
from trtsmith.core.cuda import find_gpu
from trtsmith.core.shapes import choose_profile
from trtsmith.core.values import ranges_seen
from trtsmith.errors import TrtsmithError
from trtsmith.graph.io import read_model
from trtsmith.graph.tidy import tidy
from trtsmith.runtime.isolated import IsolatedEngine
from trtsmith.runtime.runner import Runner
from trtsmith.sources.source import Source
from trtsmith.stages.rebuilding import as_built, float_graph, recorded_source
from trtsmith.verification import locate
from trtsmith.verification.blame import blame
from trtsmith.verification.locate import Divergence
from trtsmith.verification.reference import Suite
from trtsmith.verification.results import Verification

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
        origin: Source | None = source
        if manifest and source.sha256 != manifest["source"]["sha256"]:
            origin = recorded_source(manifest, runner.profiles, stack)
        if manifest is None or origin is None:
            return Divergence(
                None,
                "a plan cannot be looked into, so locating needs its manifest and the model that "
                "it was built from",
            )
        given = float_graph(origin, manifest, runner.profiles)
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

        return locate.bisect(reference, as_built(given, manifest), run, inputs, output, tolerance)
