"""ONNX's own operator cases through `build`, beside the bare parser and builder.

Each is built in its own precision, and held to its own outputs. A GPU executes the engines.
Usage: python benchmarks/operators.py [--only PATTERN] [--sample N] [--covering LOG] [--log FILE]
"""

import argparse
import collections
import concurrent.futures
import json
import multiprocessing
import random
import re
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import bare
import numpy as np
import onnx

import trtsmith
from trtsmith.core.children import Child
from trtsmith.core.staging import write_atomically

SECONDS = 120
FAULTS = ("traceback", "hang", "wrong")
CAUSES = {  # The first that matches a refusal counts.
    "Text, a sequence or an optional value is an input or output": (
        "not a tensor of numbers|does not state its number of axes|has no sequences"
    ),
    "An input must be a constant, as --values makes it": "needs a constant",
    "A float input decides a shape": "is a shape tensor",
    "A size depends on the data": "depends on the data",
    "The operator is no part of the standard set": "no standard operator",
    "TensorRT lacks the operator, and it has no form": "lacks the operator|Plugin not found",
    "TensorRT lacks a type": "dat[ae] ?type|--precision int8",
    "TensorRT lacks a setting of the operator": "cannot take these parts",
    "The graph misses the case's own outputs": "misses the tolerance",
    "The builder fails": "could not build",
    "ONNX Runtime and onnx's evaluator cannot run it": "ONNX Runtime|Only an engine can run",
}


def collect() -> list[tuple]:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [(case.name, case.model, *case.data_sets[0]) for case in collect_testcases()]


def _named(values, arrays) -> dict:
    def plain(array):
        if isinstance(array, onnx.TensorProto):
            return onnx.numpy_helper.to_array(array)
        return np.asarray(array) if isinstance(array, np.generic) else array

    return {value.name: plain(array) for value, array in zip(values, arrays, strict=False)}


def _ours(path: Path, inputs: dict, expected: dict) -> tuple[str, str, list[str]]:
    """Return the outcome, what was said, and the lowered operators and other repairs."""
    engine = path.with_suffix(".engine")
    types = {str(getattr(array, "dtype", "")) for array in (*inputs.values(), *expected.values())}
    precision = "bf16" if "bfloat16" in types else "fp16" if "float16" in types else "fp32"
    options = {"precision": precision, "allow_random": True, "exact_budget": 0}
    shapes = {name: np.shape(a) for name, a in inputs.items() if isinstance(a, np.ndarray)}
    result = trtsmith.build(path, engine, shapes=shapes, data=inputs, reference=expected, **options)
    lowered = (re.search(r"cannot take (\S+) in", each.description) for each in result.repairs)
    made = [op[1] if op else each.name for op, each in zip(lowered, result.repairs, strict=True)]
    if result.verification.engine_executed and "random" not in str(result.verification.notes):
        with trtsmith.load(engine) as loaded:  # A second opinion, which shares no code of ours.
            for (name, output), wanted in zip(
                loaded(inputs).items(), expected.values(), strict=True
            ):
                got, wanted = output.astype(np.float64), wanted.astype(np.float64)
                slack = 1e-2 * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
                if got.shape != wanted.shape or not np.allclose(got, wanted, 0, slack, True):
                    return "wrong", name, made
    return "built", "", made


_baseline: list[Child] = []


def _bare(path: Path, inputs: dict) -> bool:
    if not _baseline or not _baseline[0].alive:
        _baseline[:] = [Child("The bare builder", trtsmith.BuildError)]
    arrays = {name: array for name, array in inputs.items() if isinstance(array, np.ndarray)}
    try:
        return _baseline[0].call(bare.builds, str(path), arrays)
    except (trtsmith.BuildError, RuntimeError):
        return False


def _expire(*_):
    raise KeyboardInterrupt


def attempt(case: tuple) -> dict:
    start, made = time.monotonic(), []
    name, model, inputs, outputs = case
    inputs, expected = _named(model.graph.input, inputs), _named(model.graph.output, outputs)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "case.onnx"))
        previous = signal.signal(signal.SIGALRM, _expire), signal.alarm(SECONDS)
        try:
            outcome, said, made = _ours(path, inputs, expected)
        except trtsmith.ToleranceError as error:
            outcome, said = "refused as wrong", str(error)
        except trtsmith.TrtsmithError as error:
            outcome, said = "refused", str(error)
        except KeyboardInterrupt:
            outcome, said = "hang", ""
        except Exception:
            outcome, said = "traceback", traceback.format_exc()
        finally:
            signal.signal(signal.SIGALRM, previous[0])
            signal.alarm(previous[1])
        return {
            "case": name,
            "operator": model.graph.node[0].op_type if len(model.graph.node) == 1 else "several",
            "seconds": time.monotonic() - start,
            "ours": outcome,
            "bare": _bare(path, inputs),
            "said": said,
            "repairs": made,
        }


def covering(results: list[dict]) -> set[str]:
    """Name two built cases for each lowered operator and each repair."""
    names = collections.defaultdict(list)
    for result in sorted(results, key=lambda result: result["case"]):
        for repair in result["repairs"]:
            names[repair].append(result["case"])
    return {name for each in names.values() for name in (each[0], each[-1])}


def print_causes(results: list[dict]) -> None:
    names = collections.defaultdict(list)
    for result in results:
        if result["ours"].startswith("refused"):
            found = (cause for cause, words in CAUSES.items() if re.search(words, result["said"]))
            names[next(found, "Another cause")].append(result["operator"])
    for cause, operators in sorted(names.items(), key=lambda item: -len(item[1])):
        counts = collections.Counter(operators).most_common()
        print(f"{len(operators):5} {cause}: {', '.join(f'{op} {n}' for op, n in counts)}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, help="a seeded sample of this many cases")
    parser.add_argument("--only", default="", help="cases whose name matches")
    parser.add_argument(
        "--covering", type=Path, help="the log of a run: sample every operator that it lowered"
    )
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--log", type=Path, help="a file for each case's outcome, to resume from")
    options = parser.parse_args()
    cases = {case[0]: case for case in collect() if re.search(options.only, case[0])}
    chosen = set() if options.sample or options.covering else set(cases)
    chosen.update(random.Random(0).sample(list(cases), options.sample or 0))
    if options.covering:
        chosen |= covering(json.loads(options.covering.read_text())) & set(cases)
    logged = json.loads(options.log.read_text()) if options.log and options.log.exists() else []
    left = chosen - {result["case"] for result in logged}
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(options.jobs, spawn) as pool:
        started = [pool.submit(attempt, case) for name, case in cases.items() if name in left]
        for done in concurrent.futures.as_completed(started):
            logged.append(done.result())
            if options.log:
                write_atomically(options.log, json.dumps(logged, indent=1).encode())
    results = [result for result in logged if result["case"] in chosen]
    print(f"onnx {onnx.__version__}: {len(results)} cases")
    print(f"bare parser and builder: {sum(result['bare'] for result in results)} built")
    print(f"trtsmith: {dict(collections.Counter(result['ours'] for result in results))}")
    print_causes(results)
    lost = [r for r in results if r["ours"] in FAULTS or (r["bare"] and r["ours"] != "built")]
    for result in lost:
        print(f"{result['case']}: {result['ours']}: {' '.join(result['said'].split())[-300:]}")
    return int(any(result["ours"] in FAULTS for result in results))


if __name__ == "__main__":
    sys.exit(main())
