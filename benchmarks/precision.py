"""Size, error and share kept wide at each precision, for three trained models.

Usage: python benchmarks/precision.py [--folder FOLDER] [--jobs N] [MODEL...]

Beside trtsmith's precisions stand a blanket FP16 cast and, if installed, ModelOpt's autocast. Each
graph is judged on ONNX Runtime with true rounding and, where it can run, as an engine.
"""

import argparse
import importlib.util
import json
import math
import multiprocessing
import sys
import tempfile
from concurrent import futures
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import trained

from trtsmith import UnavailableError
from trtsmith.compile.builder import Builder
from trtsmith.compile.settings import Settings
from trtsmith.core.cuda import find_gpu
from trtsmith.core.records import to_json
from trtsmith.graph.tidy import tidy
from trtsmith.onnx_runtime.probe import tensor_shapes
from trtsmith.precision.account import operations
from trtsmith.precision.cast import narrow
from trtsmith.precision.kinds import TOLERANCES
from trtsmith.precision.lowering import Lowering
from trtsmith.precision.recipe import Recipe
from trtsmith.sources import Source
from trtsmith.stages.compiling import Checked, Forge, Forged, check_graph
from trtsmith.stages.fitting import passing_candidate
from trtsmith.stages.task import Request, Task

BLANKET, AUTOCAST = "blanket FP16 cast", "ModelOpt autocast"
ROWS = ["fp32", "fp16", BLANKET, AUTOCAST, "bf16", "int8-weights", "int8", "fp8"]


class RememberingTask(Task):
    """Keeps each search's result beside the model, so that a GPU machine need only check it."""

    def lower(self, precision: str) -> Lowering:
        file = self.source.path.with_suffix(f".{precision}.json")
        lowering = Lowering(self.model, Recipe(precision), self.suite, calibration=self.calibration)
        if file.exists():
            lowering.recipe = Recipe(**json.loads(file.read_text()))
        lowering.fit(self.tolerance)
        file.write_text(to_json(lowering.recipe))
        return lowering


def autocast(task: Task) -> ir.Model:
    from modelopt.onnx.autocast import convert_to_mixed_precision

    with tempfile.TemporaryDirectory() as folder:
        np.savez(data := f"{folder}/data.npz", **task.suite.cases[0].inputs)
        converted = convert_to_mixed_precision(
            str(task.source.path),
            low_precision_type="fp16",
            keep_io_types=True,
            calibration_data=data,
        )
    return tidy(ir.from_proto(converted), task.profiles)


def fp32_share(task: Task, graph: ir.Model) -> float:
    shapes = tensor_shapes(graph, task.suite.cases[0].inputs)
    costs = {node: operations(node, shapes) for node in graph.graph}
    wide = sum(cost for node, cost in costs.items() if node.outputs[0].dtype == ir.DataType.FLOAT)
    return wide / sum(costs.values())


class Row(NamedTuple):
    size: int | None  # None if this TensorRT cannot build it.
    wide: float  # The share of the arithmetic that is wider than asked.
    emulated_error: float
    engine_error: float | None


def measure(name: str, folder: Path, row: str) -> Row:
    model, samples = trained.prepare(name, folder)
    tolerance = TOLERANCES.get(row, TOLERANCES["fp16"])
    # With "auto", every row is judged on the same held-out samples.
    request = Request("auto", trained.SHAPES[name], data=samples, tolerance=tolerance)
    task = RememberingTask(Source(model), request)
    with Builder(Settings(), find_gpu()) as builder:
        forge = Forge.with_defaults(task, builder, exact_budget=0)

        def finish(graph: ir.Model) -> Checked:
            try:
                return forge(graph)
            except UnavailableError:  # This TensorRT lacks the precision; the row says so.
                return check_graph(task, graph)

        if row in TOLERANCES:
            candidate = passing_candidate(task, row, finish)
            result, wide = candidate.result, 1 - candidate.lowering.mix().narrow_share
        else:
            graph = narrow(task.model, ir.DataType.FLOAT16) if row == BLANKET else autocast(task)
            result, wide = finish(graph), fp32_share(task, graph)
    executed = result.verification.engine_executed
    emulated = check_graph(task, result.graph) if executed else result
    size = result.plan.size if isinstance(result, Forged) else None
    found = Row(
        size, wide, emulated.verification.error, result.verification.error if executed else None
    )
    print(name, row, found, file=sys.stderr, flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(trained.SHAPES))
    parser.add_argument("--folder", type=Path, default=Path("models"))
    parser.add_argument("--jobs", type=int, default=1, help="rows to work on at once")
    options = parser.parse_args()
    rows = [row for row in ROWS if row != AUTOCAST or importlib.util.find_spec("modelopt")]
    for name in options.models:
        trained.prepare(name, options.folder)
    with futures.ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        started = {
            (name, row): pool.submit(measure, name, options.folder, row)
            for name in options.models
            for row in rows
        }
    print("| model | precision | MB | of FP32 | kept wide | emulated error | engine's error |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for (name, row), future in started.items():
        if error := future.exception():
            print(f"| {name} | {row} | failed: {' '.join(str(error).split())} |")
            continue
        found, fp32 = future.result(), started[name, "fp32"]
        size = f"{found.size / 1e6:.1f} |" if found.size else "not built |"
        if found.size and not fp32.exception():
            size += f" {found.size / fp32.result().size:.2f}"
        errors = f"{spell(found.emulated_error)} | {spell(found.engine_error)}"
        print(f"| {name} | {row} | {size} | {found.wide:.1%} | {errors} |")


def spell(error: float | None) -> str:
    if error is None:
        return "not executed"
    return f"{error:.1e}" if math.isfinite(error) else "NaN or Inf"


if __name__ == "__main__":
    main()
