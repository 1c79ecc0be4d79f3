"""Size, error and share kept wide at each precision, for three trained models.

Usage: python benchmarks/precision.py [--folder FOLDER] [--jobs N] [MODEL...]

Beside trtsmith's precisions stand a blanket FP16 cast and, if installed, ModelOpt's autocast. Each
graph is judged on ONNX Runtime with true rounding and, where it can run, as an engine.
"""

import argparse
import importlib.util
import math
import multiprocessing
import sys
import tempfile
from concurrent import futures
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import trained
from prepared import prepare

from trtsmith import UnavailableError
from trtsmith.compile.builder import Builder
from trtsmith.formats.options.groups import BuilderSettings
from trtsmith.formats.options.precisions import TOLERANCES
from trtsmith.formats.records import Types
from trtsmith.graph.tidy import tidy
from trtsmith.optimize.compiler import Compiler
from trtsmith.optimize.driver import Driver, check_graph
from trtsmith.optimize.search import EngineSearch, find_graph
from trtsmith.passes.precision.account import operations
from trtsmith.passes.precision.cast import narrow
from trtsmith.prepare.repair import PreparedModel
from trtsmith.runtime.cuda import find_gpu
from trtsmith.runtime.onnxruntime.probe import tensor_shapes

BLANKET, AUTOCAST = "blanket FP16 cast", "ModelOpt autocast"
ROWS = ["fp32", "fp16", BLANKET, AUTOCAST, "bf16", "int8-weights", "int8", "fp8"]


def autocast(model: PreparedModel) -> ir.Model:
    from modelopt.onnx.autocast import convert_to_mixed_precision

    with tempfile.TemporaryDirectory() as folder:
        np.savez(data := f"{folder}/data.npz", **model.reference.cases[0].inputs)
        converted = convert_to_mixed_precision(
            model.export.source.name,
            low_precision_type="fp16",
            keep_io_types=True,
            calibration_data=data,
        )
    return tidy(ir.from_proto(converted), model.reference.profiles)


def fp32_share(model: PreparedModel, graph: ir.Model) -> float:
    shapes = tensor_shapes(graph, model.reference.cases[0].inputs)
    costs = {node: operations(node, shapes) for node in graph.graph}
    wide = sum(cost for node, cost in costs.items() if node.outputs[0].dtype == ir.DataType.FLOAT)
    return wide / sum(costs.values())


class Row(NamedTuple):
    size: int | None  # None if this TensorRT cannot build it.
    wide: float  # The share of the arithmetic that is wider than asked.
    emulated_error: float
    engine_error: float | None


def measure(name: str, folder: Path, row: str) -> Row:
    path, samples = trained.prepare(name, folder)
    tolerance = TOLERANCES.get(row, TOLERANCES["fp16"])
    # With "auto", every row is judged on the same held-out samples.
    model, calibration, spec = prepare(
        path,
        precision="auto",
        shapes=trained.SHAPES[name],
        data=samples,
        tolerance=tolerance,
        exact_budget=0,
    )
    if row not in TOLERANCES:  # Its types are in the graph already.
        graph = narrow(model.graph, ir.DataType.FLOAT16) if row == BLANKET else autocast(model)
        wide, model = fp32_share(model, graph), replace(model, graph=graph)
    with Builder(BuilderSettings(), find_gpu()) as builder:
        driver = Driver(model, spec, compiler := Compiler(builder, model, spec))
        if row in TOLERANCES:
            try:
                fitted = EngineSearch(driver).in_precision(row, calibration)
            except UnavailableError:  # This TensorRT lacks the precision; the row says so.
                fitted = find_graph(Driver(model, spec), row, calibration, {})
            result, wide = fitted.outcome, 1 - fitted.mix.narrow_share
        else:
            recipe = compiler.default_recipe(Types("fp32"))
            result = driver.search(recipe, [])
            if result.built is None:  # A graph that misses is not built unasked.
                result.built = compiler.build(result.graph, result.recipe, to_check=False)
    assert result.verification is not None
    executed, error = result.verification.engine_executed, result.verification.error
    emulated = check_graph(model, result.graph, tolerance).error if executed else error
    found = Row(
        result.plan.size if result.built else None, wide, emulated, error if executed else None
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
