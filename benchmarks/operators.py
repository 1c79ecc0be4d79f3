"""ONNX's own operator cases through `build`, beside the bare parser and builder.

Each is built in its own precision, and held to its own outputs. A GPU executes the engines.
Usage: python benchmarks/operators.py [--sample N] [--only PATTERN] [--jobs N] [--log FILE]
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

SECONDS = 120
FAULTS = ("traceback", "hang", "wrong")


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


def _ours(path: Path, inputs: dict, expected: dict) -> tuple[str, str]:
    engine = path.with_suffix(".engine")
    types = {str(getattr(array, "dtype", "")) for array in (*inputs.values(), *expected.values())}
    precision = "bf16" if "bfloat16" in types else "fp16" if "float16" in types else "fp32"
    options = {"precision": precision, "allow_random": True, "exact_budget": 0}
    shapes = {name: np.shape(a) for name, a in inputs.items() if isinstance(a, np.ndarray)}
    result = trtsmith.build(path, engine, shapes=shapes, data=inputs, reference=expected, **options)
    if result.verification.engine_executed and "random" not in str(result.verification.notes):
        with trtsmith.load(engine) as loaded:  # A second opinion, which shares no code of ours.
            for (name, output), wanted in zip(
                loaded(inputs).items(), expected.values(), strict=True
            ):
                got, wanted = output.astype(np.float64), wanted.astype(np.float64)
                slack = 1e-2 * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
                if got.shape != wanted.shape or not np.allclose(got, wanted, 0, slack, True):
                    return "wrong", name
    return "built", ""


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
    start = time.monotonic()
    name, model, inputs, outputs = case
    inputs, expected = _named(model.graph.input, inputs), _named(model.graph.output, outputs)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "case.onnx"))
        previous = signal.signal(signal.SIGALRM, _expire), signal.alarm(SECONDS)
        try:
            outcome, said = _ours(path, inputs, expected)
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
            "seconds": time.monotonic() - start,
            "ours": outcome,
            "bare": _bare(path, inputs),
            "said": said,
        }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, help="a seeded sample of this many cases")
    parser.add_argument("--only", default="", help="cases whose name matches")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--log", type=Path, help="a file for each case's outcome")
    options = parser.parse_args()
    cases = [case for case in collect() if re.search(options.only, case[0])]
    if options.sample:
        cases = random.Random(0).sample(cases, options.sample)
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(options.jobs, spawn) as pool:
        results = []
        for done in concurrent.futures.as_completed(pool.submit(attempt, case) for case in cases):
            results.append(done.result())
            if options.log:
                options.log.write_text(json.dumps(results, indent=1))
    print(f"onnx {onnx.__version__}: {len(results)} cases")
    print(f"bare parser and builder: {sum(result['bare'] for result in results)} built")
    print(f"trtsmith: {dict(collections.Counter(result['ours'] for result in results))}")
    lost = [r for r in results if r["ours"] in FAULTS or (r["bare"] and r["ours"] != "built")]
    for result in lost:
        print(f"{result['case']}: {result['ours']}: {' '.join(result['said'].split())[-300:]}")
    return int(any(result["ours"] in FAULTS for result in results))


if __name__ == "__main__":
    sys.exit(main())
