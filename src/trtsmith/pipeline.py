"""The main job, from top to bottom."""

import functools
import shutil
from pathlib import Path
from typing import Any

from trtsmith.cuda import find_gpu
from trtsmith.engine.builder import Builder
from trtsmith.engine.manifest import manifest_path
from trtsmith.engine.planfile import weights_path
from trtsmith.engine.settings import Settings
from trtsmith.errors import InputError, UnavailableError
from trtsmith.files import PathLike, Staging, writing
from trtsmith.graph.io import write_model
from trtsmith.jobs import record, reporting, tuning
from trtsmith.jobs.blockers import require_buildable
from trtsmith.jobs.candidate import passing_candidate
from trtsmith.jobs.capability import require_refit
from trtsmith.jobs.forge import Forge, check_graph
from trtsmith.jobs.results import BuildResult, ExportResult
from trtsmith.jobs.task import Request, Task, Vet
from trtsmith.precision.calibration import save_calibration
from trtsmith.records import to_json
from trtsmith.report.page import write_page
from trtsmith.samples.data import data_files
from trtsmith.sources.source import Source


def make_engine(
    model: Any,
    output: Path,
    request: Request,
    settings: Settings,
    exact_budget: int,
    tune_seconds: float | None,
    save_onnx: PathLike | None,
    report: PathLike | None,
) -> BuildResult:
    with (
        request.open(model, request.images) as source,
        _staging(source, request) as staging,
        Builder(settings, find_gpu()) as builder,
    ):
        plan_file, manifest_file = staging.path(output), staging.path(manifest_path(output))
        graph_file = staging.path(save_onnx) if save_onnx else None
        weights_file = staging.path(weights_path(output)) if settings.strip_weights else None
        page_file = staging.path(report) if report else None
        require_refit(builder)
        if tune_seconds is not None and not builder.toolchain.runs_here:
            raise UnavailableError(
                "--tune times engines, so it needs a GPU that they are built for. "
                "Leave it out, or build on the target machine."
            )

        task = _prepare(source, request, staging, functools.partial(require_buildable, builder))
        forge = Forge.with_defaults(task, builder, exact_budget)
        chosen, trials = tuning.choose_precision(forge)
        if tune_seconds is not None:
            chosen, tuned = tuning.tune(forge, chosen, tune_seconds)
            trials += tuned

        result = record.build_result(task, chosen, output, builder, trials)
        for path in filter(None, (graph_file, weights_file)):
            write_model(chosen.result.graph, path)
        manifest = record.manifest(task, chosen, builder.toolchain, result, weights_file)
        with writing(output):
            shutil.copyfile(chosen.result.plan.path, plan_file)
            manifest_file.write_text(to_json(manifest))
        if page_file:
            write_page(
                page_file, reporting.build_page(task, chosen.result.graph, result, plan_file)
            )
    return result


def make_graph(model: Any, output: Path, request: Request) -> ExportResult:
    if request.precision == "auto":
        raise InputError("'auto' times engines, so it is for build. Name a precision to export.")
    with request.open(model, request.images) as source, _staging(source, request) as staging:
        graph_file = staging.path(output)
        task = _prepare(source, request, staging)
        chosen = passing_candidate(task, request.precision, lambda graph: check_graph(task, graph))
        size = write_model(chosen.result.graph, graph_file)
    unrecorded = (
        "An ONNX file does not record how its data is prepared. Give `run` those options again."
    )
    notes = [unrecorded] * bool(request.preprocessing.given())
    return record.export_result(task, chosen, output, size, notes)


def _staging(source: Source, request: Request) -> Staging:
    saved = [Path(request.calibration)] if request.calibration else []
    return Staging(
        protect=[*source.files, *data_files(request.data), *data_files(request.reference), *saved]
    )


def _prepare(source: Source, request: Request, staging: Staging, vet: Vet | None = None) -> Task:
    calibration_file = staging.path(request.save_calibration) if request.save_calibration else None
    task = Task(source, request, vet)
    if calibration_file and task.calibration:
        save_calibration(task.calibration, calibration_file)
    return task
