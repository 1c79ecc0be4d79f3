"""The further measurements that a page shows."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtsmith.api.bench import BenchResult, bench
from trtsmith.core.shapes import batch_size
from trtsmith.errors import TrtsmithError
from trtsmith.report.page import Checked, Page
from trtsmith.stages.results import BuildResult
from trtsmith.stages.task import Task
from trtsmith.verification.locate import errors_along
from trtsmith.verification.reference import Suite

log = logging.getLogger(__name__)

_SECONDS = 0.3


def along_layers(source: ir.Model, candidate: ir.Model, suite: Suite) -> list[tuple[str, float]]:
    """Nothing, for graphs that only TensorRT can run."""
    log.info("Measuring the error along the layers")
    try:
        return errors_along(source, candidate, min(suite.cases, key=lambda case: case.size).inputs)
    except TrtsmithError as error:
        log.warning("The report has no error along the layers. %s", error)
        return []


def time_files(
    paths: Sequence[Path], names: Sequence[Any], suite: Suite, plugins: Any
) -> BenchResult:
    """At each batch size that was verified, and under the names that the user knows."""
    chosen = (case for case in suite.cases if case.label in ("min", "opt", "max", "listed"))
    batches = {batch_size(suite.profiles, case.shapes) for case in chosen} - {0}
    timed = bench(
        paths, shapes=suite.profiles, batches=sorted(batches), seconds=_SECONDS, layers=True,
        plugins=plugins, data=[case.inputs for case in suite.cases[:1]],
    )  # fmt: skip
    known = {str(path): str(name) for path, name in zip(paths, names, strict=True)}
    rows = tuple(dataclasses.replace(row, model=known[row.model]) for row in timed.rows)
    return BenchResult("the inputs that verified", rows)


def build_page(task: Task, graph: ir.Model, result: BuildResult, plan: Path) -> Page:
    """`plan` is where the engine lies for now."""
    verification, timed = result.verification, None
    if verification.engine_executed:
        timed = time_files([plan], [result.path], task.suite, task.request.plugins)
    errors = along_layers(task.model, graph, task.suite) if task.runnable else []
    checked = Checked(str(result.path), verification, errors, notes=result.notes)
    return Page(f"build {Path(task.source.name).name}", [checked], result, timed, size=result.size)
