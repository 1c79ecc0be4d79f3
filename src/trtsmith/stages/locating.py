"""Finds where a candidate that misses first departs from its source."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from trtsmith.compile.builder import Builder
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
from trtsmith.stages.rebuilding import as_built, float_graph, recorded_source, settings_as_built
from trtsmith.verification import locate
from trtsmith.verification.blame import blame
from trtsmith.verification.locate import Divergence
from trtsmith.verification.reference import Reference
from trtsmith.verification.results import Verification

log = logging.getLogger(__name__)


def first_divergence(
    source: Source,
    path: Path,
    runner: Runner,
    reference: Reference,
    verification: Verification,
    plugins: Sequence[Path],
) -> Divergence:
    log.info("Locating the divergence")
    case, differences = reference.smallest_miss(verification)
    missed = [difference.name for difference in differences]
    inputs, tolerance = case.inputs, verification.tolerance
    try:
        if runner.is_engine:
            return _in_engine(source, runner, inputs, missed[0], tolerance, plugins)
        candidate = tidy(read_model(path))
        if source.framework:
            return blame(source.steps(inputs), candidate, inputs, tolerance)
        graph = tidy(source.export(reference.profiles, None).model)
        return locate.scan(graph, candidate, inputs, missed, tolerance)
    except TrtsmithError as error:
        return Divergence(None, f"the search failed: {error}")


def _in_engine(
    source: Source,
    runner: Runner,
    inputs: Arrays,
    output: str,
    tolerance: float,
    plugins: Sequence[Path],
) -> Divergence:
    with contextlib.ExitStack() as stack:
        manifest = runner._manifest
        origin: Source | None = source
        if manifest and source.sha256 != manifest.source.sha256:
            origin = recorded_source(manifest, stack)
        if manifest is None or origin is None:
            return Divergence(
                None,
                "a plan cannot be looked into, so locating needs its manifest and the model that "
                "it was built from",
            )
        given = float_graph(origin, manifest.profiles, manifest.source.exporter)
        reference = given if source.framework else tidy(source.export(runner.profiles, None).model)
        shapes = {name: array.shape for name, array in inputs.items()}
        profile = runner.profiles[choose_profile(runner.profiles, shapes)]
        builder = stack.enter_context(Builder(settings_as_built(manifest), find_gpu(), plugins))
        values = ranges_seen(runner.inputs, [inputs])

        def run(part: ir.Model) -> Arrays:
            plan = builder.build(part, [profile], values)
            with IsolatedEngine(plan.path, tuple(plugins)) as engine:
                return engine({spec.name: inputs[spec.name] for spec in engine.inputs})

        return locate.bisect(reference, as_built(given, manifest), run, inputs, output, tolerance)
