"""The main job, from top to bottom."""

import functools
import shutil
from pathlib import Path
from typing import Any

from trtsmith.artifact.manifest import manifest_path
from trtsmith.artifact.planfile import weights_path
from trtsmith.compile.blockers import require_buildable
from trtsmith.compile.builder import Builder
from trtsmith.compile.capability import require_refit
from trtsmith.compile.settings import Settings
from trtsmith.core.cuda import find_gpu
from trtsmith.core.files import PathLike, writing
from trtsmith.core.records import to_json
from trtsmith.core.staging import Staging
from trtsmith.data.dataset import data_files
from trtsmith.errors import InputError, UnavailableError
from trtsmith.graph.io import write_model
from trtsmith.precision.calibration import save_calibration
from trtsmith.report.page import write_page
from trtsmith.sources.source import Source
from trtsmith.stages import publishing as record
from trtsmith.stages import reporting, tuning
from trtsmith.stages.compiling import Forge, check_graph
from trtsmith.stages.fitting import passing_candidate
from trtsmith.stages.results import BuildResult, ExportResult
from trtsmith.stages.task import Request, Task, Vet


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
