"""Finds where a candidate that misses first departs from its source."""

import contextlib
import logging
import time
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from trtsmith.compile.builder import Builder
from trtsmith.core.arrays import Arrays
from trtsmith.core.shapes import choose_profile
from trtsmith.core.values import ranges_seen
from trtsmith.errors import TrtsmithError
from trtsmith.formats.recipe import Recipe
from trtsmith.frontends.sources.source import Source
from trtsmith.graph.io import read_model
from trtsmith.graph.tidy import tidy
from trtsmith.optimize.miscompiles.parts import Part
from trtsmith.optimize.miscompiles.workbench import SECONDS, Workbench
from trtsmith.prepare.blame import blame
from trtsmith.prepare.replay import as_built, recorded_graph, recorded_source
from trtsmith.runtime.cuda import find_gpu
from trtsmith.runtime.isolated import IsolatedEngine
from trtsmith.runtime.pool import engines_that_fit
from trtsmith.runtime.runner import Runner
from trtsmith.verification import locate
from trtsmith.verification.compare import Difference
from trtsmith.verification.reference import Reference
from trtsmith.verification.results import Divergence, Verification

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
        if isinstance(runner, IsolatedEngine):
            return _in_engine(source, runner, inputs, differences[0], tolerance, plugins)
        candidate = tidy(read_model(path))
        if source.framework:
            return blame(source.steps(inputs), candidate, inputs, tolerance)
        graph = tidy(source.export(reference.profiles, None).model)
        return locate.scan(graph, candidate, inputs, missed, tolerance)
    except TrtsmithError as error:
        return Divergence(None, f"the search failed: {error}")


def _in_engine(
    source: Source,
    runner: IsolatedEngine,
    inputs: Arrays,
    miss: Difference,
    tolerance: float,
    plugins: Sequence[Path],
) -> Divergence:
    with contextlib.ExitStack() as stack:
        manifest = runner._manifest
        origin: Source | None = source
        if manifest and source.sha256 != manifest.source.sha256:
            origin = recorded_source(manifest, runner.path, stack)
        if manifest is None or origin is None:
            return Divergence(
                None,
                "a plan cannot be looked into, so locating needs its manifest and the model that "
                "it was built from",
            )
        given = recorded_graph(origin, manifest)
        reference = given if source.framework else tidy(source.export(runner.profiles, None).model)
        shapes = {name: array.shape for name, array in inputs.items()}
        profile = runner.profiles[choose_profile(runner.profiles, shapes)]
        recipe = Recipe.of(manifest)
        builder = stack.enter_context(Builder(recipe.settings, find_gpu(), plugins))
        values = ranges_seen(runner.inputs, [inputs])
        graph = as_built(given, recipe)
        width = engines_that_fit(
            runner.memory(), manifest.plan.bytes, sum(array.nbytes for array in inputs.values())
        )
        bench = Workbench(builder, builder.settings, values, width, time.monotonic() + SECONDS)

        def run(part: ir.Model) -> Arrays | None:
            return bench.outputs(Part(part, profile, inputs))

        return locate.bisect(reference, graph, run, inputs, miss, tolerance, width, bench.deadline)
