"""The part of `verify` that runs the source."""

import contextlib
import functools
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtsmith.api.bench import time_files
from trtsmith.core.shapes import Profile, Shapes
from trtsmith.core.staging import Staging
from trtsmith.errors import BuildError, InputError
from trtsmith.formats.options.commands import VerifySpec
from trtsmith.formats.options.named_sizes import parse_sizes
from trtsmith.formats.planfile import is_plan
from trtsmith.formats.recipe import Recipe
from trtsmith.formats.records import PixelInputs
from trtsmith.frontends.hub.opening import resolve
from trtsmith.frontends.sources.opening import open_source, open_with_steps, stated_batch, untraced
from trtsmith.frontends.sources.source import Source
from trtsmith.graph.branches import branch_shapes, has_branches
from trtsmith.graph.io import read_model
from trtsmith.graph.tidy import tidy
from trtsmith.prepare.reference import record_reference
from trtsmith.prepare.replay import as_built, lacking_functions, recorded_graph, spec_as_built
from trtsmith.prepare.samples import judging_samples, open_data
from trtsmith.report.divergence import first_divergence
from trtsmith.report.measures import along_layers
from trtsmith.report.page import CheckedModel, Page, write_page
from trtsmith.runtime.isolated import IsolatedEngine
from trtsmith.runtime.onnxruntime.runner import OnnxRunner
from trtsmith.runtime.onnxruntime.sessions import users_graph
from trtsmith.runtime.runner import Runner
from trtsmith.runtime.trust import plugins_for
from trtsmith.verification.advice import metric_advice
from trtsmith.verification.both_plans import check_with_bounded
from trtsmith.verification.cases import ORDERS
from trtsmith.verification.kinds import VALUES
from trtsmith.verification.masks import has_a_stray_mask
from trtsmith.verification.output_kinds import output_kinds, suppresses
from trtsmith.verification.recorded import criteria_for, record_pass
from trtsmith.verification.reference import Reference
from trtsmith.verification.results import CandidateResult
from trtsmith.verification.roundings import rounded_runs
from trtsmith.verification.shared_ranges import shared_profiles

log = logging.getLogger(__name__)


def compare(source: Any, paths: Sequence[Path], spec: VerifySpec) -> list[CandidateResult]:
    with contextlib.ExitStack() as stack:
        runners = [stack.enter_context(_open(path, spec.plugins)) for path in paths]
        peer = next((runner for runner in runners if runner.is_engine), runners[0])
        recorded = peer.is_engine or bool(peer._steps or peer._verified)
        source, spec = resolve(source, spec_as_built(spec, peer._manifest), peer.inputs, recorded)
        if peer._manifest and not (spec.sizes or spec.shapes or spec.batch):
            spec = replace(spec, sizes=parse_sizes(peer._manifest.sizes))
        data = open_data(spec, spec, peer._manifest)
        if steps := peer._steps:
            data = data.prepared_as(spec.over(steps.for_files), steps)
        if steps and steps.change_the_graph:
            source = stack.enter_context(open_with_steps(source, spec, steps))
        else:
            pixels = _pixels(runners)
            source = stack.enter_context(open_source(source, spec, data.inputs, pixels, peer))
        read = [*source.files, *data.files, *spec.files("read")]
        read += (file for runner in runners for file in runner._files)
        page = stack.enter_context(Staging(read)).path(spec.report) if spec.report else None
        profiles = shared_profiles(source.inputs, runners, spec, data.inputs)
        source = untraced(source, profiles, stated_batch(spec, peer._manifest))
        graph, own = _graph(source, profiles, paths, runners)
        doubtful = _branch_shapes(source, paths, profiles)
        samples = judging_samples(data, source, profiles, spec)
        reference = record_reference(
            source, profiles, samples, spec, graph, peer.outputs, doubtful, own_graph=own
        )
        if not own:
            runs = rounded_runs(functools.partial(_exported, source, profiles))
            reference = replace(reference, outputs=replace(reference.outputs, rounded_runs=runs))
        if source.framework:
            usual = (
                c
                for c in reference.cases
                if c.label != ORDERS or not has_a_stray_mask(c, profiles[0])
            )
            reference = reference.only(list(usual))
        results = [
            _check(source, reference, path, runner, spec)
            for path, runner in zip(paths, runners, strict=True)
        ]
        if page:
            write_page(page, _page(source, reference, runners, results, spec))
    return results


def _graph(
    source: Source,
    profiles: Sequence[Profile],
    paths: Sequence[Path],
    runners: Sequence[Runner],
) -> tuple[ir.Model | None, bool]:
    """Return a tidy graph of the model, and whether it is the source's own.

    A framework's model is exported only if a candidate shows outputs that have a rule of their own.
    """
    graph = source.model or next((read_model(path) for path in paths if not is_plan(path)), None)
    with contextlib.suppress(InputError, BuildError):  # Then every output is judged as values.
        if source.model:
            return tidy(source.export(profiles, None).model, profiles), True
        rules = {kind.name for kind in output_kinds(tidy(graph)).values()} if graph else set()
        for manifest in filter(None, (runner._manifest for runner in runners)):
            rules.update(manifest.output_kinds.values())
        if rules - {VALUES} or (graph and any(map(suppresses, graph.graph))):
            return _exported(source, profiles), True
    return graph, False


def _exported(source: Source, profiles: Sequence[Profile]) -> ir.Model:
    return tidy(source.export(profiles, source.exporters[0]).model, profiles)


def _branch_shapes(
    source: Source, paths: Sequence[Path], profiles: Sequence[Profile]
) -> list[Shapes]:
    """Find shapes for the branches of the source's graph, and of each candidate that is one."""
    graphs = [read_model(path) for path in paths if not is_plan(path)]
    if source.model and has_branches(source.model):
        with contextlib.suppress(InputError):  # Its batch cannot be freed, though it runs singly.
            graphs.append(source.export(profiles, None).model)
    tidied = (tidy(graph, profiles) for graph in graphs if has_branches(graph))
    return [shapes for graph in tidied for shapes in branch_shapes(graph, profiles)]


def _check(
    source: Source, reference: Reference, path: Path, runner: Runner, spec: VerifySpec
) -> CandidateResult:
    log.info("Checking %s", path.name)
    manifest, divergence, notes = runner._manifest, None, list[str]()
    criteria, tolerance = criteria_for(runner, spec.criteria)
    own = bool(manifest and manifest.source.sha256 == source.sha256)
    reference = reference.judged_by(replace(criteria, same_weights=own))
    verification = check_with_bounded(reference, runner, tolerance)
    if not verification.passed and verification.error < math.inf:
        notes += metric_advice(reference, runner, tolerance)
    if spec.locate and not verification.passed:
        plugins = plugins_for(path, manifest, spec.plugins)
        divergence = first_divergence(source, path, runner, reference, verification, plugins)
    if manifest:
        source.require_unchanged()
        if not own:
            notes.append("The engine was built from another model than this source.")
        complete = own and reference.spans_range and reference.profiles == runner.profiles
        notes += record_pass(runner, path, spec.criteria, verification, complete)
    return CandidateResult(
        path, runner.precision, verification, divergence, tuple(notes), runner.narrow_share
    )


def _page(
    source: Source,
    reference: Reference,
    runners: Sequence[Runner],
    results: Sequence[CandidateResult],
    spec: VerifySpec,
) -> Page:
    checked = []
    for runner, result in zip(runners, results, strict=True):
        errors = []
        if (manifest := runner._manifest) and manifest.source.sha256 == source.sha256:
            if lacking := lacking_functions(source, manifest):
                log.warning("The page shows no errors by layer. %s", lacking)
            else:
                graph = recorded_graph(source, manifest)
                errors = along_layers(graph, as_built(graph, Recipe.of(manifest)), reference)
        elif not runner.is_engine and not source.framework:
            graph = tidy(source.export(reference.profiles, None).model)
            errors = along_layers(graph, tidy(read_model(result.path)), reference)
        found = result.verification, errors, result.first_divergence, result.notes, source.around
        checked.append(CheckedModel(str(result.path), *found))
    paths = [result.path for result in results if result.verification.error < math.inf]
    timed = time_files(paths, paths, reference, spec.plugins) if paths else None
    return Page(f"verify {Path(source.name).name}", checked, timed=timed)


def _open(path: Path, plugins: tuple[Path, ...]) -> Runner:
    if is_plan(path):
        return IsolatedEngine(path, plugins)
    with users_graph(is_source=False):
        return OnnxRunner(read_model(path), path, literal=True).as_exported()


def _pixels(runners: Sequence[Runner]) -> PixelInputs:
    """Find the pixel inputs of any engine, so that the source gets the same preprocessing."""
    stored = (runner._manifest.uint8_images for runner in runners if runner._manifest)
    return max(stored, key=lambda images: len(images.names), default=PixelInputs())
