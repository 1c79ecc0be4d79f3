"""`verify`."""

import contextlib
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from trtsmith.artifact.manifest import manifest_path
from trtsmith.artifact.planfile import is_plan
from trtsmith.core.files import PathLike, existing_file, listed_models
from trtsmith.core.records import to_json
from trtsmith.core.shapes import parse_batches
from trtsmith.core.staging import Staging, write_atomically
from trtsmith.data import samples as real
from trtsmith.data.dataset import data_files
from trtsmith.errors import InputError
from trtsmith.graph.io import read_model
from trtsmith.graph.tidy import tidy
from trtsmith.onnx_runtime.runner import OnnxRunner
from trtsmith.precision.kinds import TOLERANCES, tolerance_for
from trtsmith.report.page import Checked, Page, write_page
from trtsmith.runtime.isolated import IsolatedEngine
from trtsmith.runtime.runner import Runner
from trtsmith.sources.rebatched import untraced
from trtsmith.sources.source import Source
from trtsmith.stages.inputs import CheckOptions, Inputs
from trtsmith.stages.locating import first_divergence
from trtsmith.stages.ranges import shared_profiles
from trtsmith.stages.rebuilding import as_built, float_graph
from trtsmith.stages.reporting import along_layers, time_files
from trtsmith.steps.pixel_inputs import ImageInputs
from trtsmith.tensorrt.plugins import Plugins, plugin_files
from trtsmith.verification.locate import Divergence
from trtsmith.verification.reference import Suite
from trtsmith.verification.results import Verification

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CandidateResult:
    path: Path
    precision: str
    verification: Verification
    first_divergence: Divergence | None
    notes: tuple[str, ...]


@dataclass(frozen=True)
class VerifyResult:
    passed: bool
    first_divergence: Divergence | None  # That of the first candidate to miss.
    candidates: tuple[CandidateResult, ...]


def verify(
    source: Any,
    *candidates: PathLike | Sequence[PathLike],
    max_samples: int = real.MAX_SAMPLES,
    tolerance: float | None = None,
    metrics: Mapping[str, str] | None = None,
    locate: bool = True,
    report: PathLike | None = None,
    **options: Unpack[CheckOptions],
) -> VerifyResult:
    """Compare engines or ONNX files with a source, all on the same inputs.

    A miss is reported in the result, not raised; with `locate`, so is the node where it starts.
    An engine brings its own ranges and tolerance. One that was built with no GPU has a pass
    recorded in its manifest. `report` names an HTML page to write.
    The other options are those of `export`.
    """
    inputs = Inputs.parse(options)
    paths = [existing_file(path, "candidate") for path in listed_models(candidates, "candidate")]
    with contextlib.ExitStack() as stack:
        runners = [stack.enter_context(_open(path, inputs.plugins)) for path in paths]
        peer = next((runner for runner in runners if runner.is_engine), runners[0])
        inputs = inputs.as_built(peer.manifest)
        origin = stack.enter_context(inputs.open(source, _image_inputs(runners), peer))
        read = [*paths, *origin.files, *data_files(inputs.data)]
        page = stack.enter_context(Staging(protect=read)).path(report) if report else None
        limits = [_tolerance(runner, tolerance) for runner in runners]
        profiles = shared_profiles(origin.inputs, runners, inputs.shapes, inputs.batch, inputs.data)
        origin = untraced(origin, profiles)
        graph = origin.model or next((read_model(p) for p in paths if not is_plan(p)), None)
        saved = inputs.saved(origin, peer.outputs, profiles, max_samples)
        suite = Suite(
            None if saved else stack.enter_context(origin.runner()),
            profiles,
            saved
            or real.samples_or_noise(inputs.data, origin.inputs, graph, profiles, max_samples),
            parse_batches(inputs.batches),
            metrics,
            inputs.value_ranges(origin.inputs),
            inputs.unjudged(graph),
        )
        results = []
        for path, runner, limit in zip(paths, runners, limits, strict=True):
            log.info("Checking %s", path.name)
            verification = suite.check(runner, limit)
            divergence = None
            if locate and not verification.passed:
                divergence = first_divergence(origin, path, runner, suite, verification)
            whole_range = suite.spans_range and profiles == runner.profiles
            notes = tuple(_update_manifest(origin, path, runner, verification, whole_range))
            results.append(CandidateResult(path, runner.precision, verification, divergence, notes))
        if page:
            write_page(page, _page(origin, suite, runners, results, inputs))
    missed = [result for result in results if not result.verification.passed]
    return VerifyResult(not missed, missed[0].first_divergence if missed else None, tuple(results))


def _page(
    source: Source,
    suite: Suite,
    runners: Sequence[Runner],
    results: Sequence[CandidateResult],
    inputs: Inputs,
) -> Page:
    checked, profiles = [], suite.profiles
    for runner, result in zip(runners, results, strict=True):
        errors = []
        if (manifest := runner.manifest) and manifest["source"]["sha256"] == source.sha256:
            graph = float_graph(source, manifest, runner.profiles)
            errors = along_layers(graph, as_built(graph, manifest), suite)
        elif not runner.is_engine and not source.framework:
            graph = tidy(source.graph(profiles, None))
            errors = along_layers(graph, tidy(read_model(result.path)), suite)
        found = result.verification, errors, result.first_divergence, result.notes
        checked.append(Checked(str(result.path), *found))
    paths = [result.path for result in results if result.verification.error < math.inf]
    timed = time_files(paths, paths, suite, inputs.plugins) if paths else None
    return Page(f"verify {Path(source.name).name}", checked, timed=timed)


def _open(path: Path, plugins: Plugins) -> Runner:
    if is_plan(path):
        return IsolatedEngine(path, plugin_files(plugins))
    return OnnxRunner(read_model(path), path, literal=True)


def _image_inputs(runners: Sequence[Runner]) -> ImageInputs:
    """An engine that takes pixels is held to the source behind the same preprocessing."""
    stored = (ImageInputs.of(runner.manifest) for runner in runners)
    return max(stored, key=lambda images: len(images.names))


def _tolerance(runner: Runner, given: float | None) -> float:
    if given is None and runner.manifest:
        given = runner.manifest["verification"]["tolerance"]
    return tolerance_for(runner.precision if runner.precision in TOLERANCES else "fp16", given)


def _update_manifest(
    source: Source, path: Path, runner: Runner, verification: Verification, whole_range: bool
) -> Iterator[str]:
    """Finish the verification that a build without a GPU left open. Yields notes."""
    if (manifest := runner.manifest) is None:
        return
    earlier = manifest["verification"]
    if manifest["source"]["sha256"] != source.sha256:
        yield "The engine was built from another model than this source."
    elif (
        verification.passed
        and whole_range
        and verification.tolerance <= earlier["tolerance"]
        and not earlier["engine_executed"]
    ):
        try:
            content = to_json(manifest | {"verification": verification}).encode()
            write_atomically(manifest_path(path), content)
            yield "The manifest now records that the engine was executed and passed."
        except InputError as error:
            yield f"The pass was not recorded in the manifest. {error}"
