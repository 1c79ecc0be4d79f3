"""trtsmith beside plain TensorRT, Polygraphy, PyTorch and torch.compile, on one GPU in one run.

Usage: python benchmarks/speed.py [WORKLOAD...]

Each contender prepares in a process of its own. Once all are ready they are timed one at a time.
Every result is checked against PyTorch in true FP32. Needs torch, polygraphy and ultralytics.
"""

import concurrent.futures
import contextlib
import multiprocessing
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import contenders
import numpy as np
import torch
from workloads import WORKLOADS

from trtsmith.measure.compare import compare
from trtsmith.measure.timing import time_calls

SECONDS = 0.4
TOLERANCE = 1e-2

Results = dict[tuple[str, int], dict[str, float]]


@torch.no_grad()
def measure(name: str, contender: str, batch: int, ready: Any, turn: Any) -> Results:
    results: Results = {}
    torch.set_num_threads(2)
    torch.cuda.set_stream(torch.cuda.Stream())
    with tempfile.TemporaryDirectory() as folder:
        calls = []
        with _reported(f"preparing {contender} for {name}"):
            prepared = getattr(contenders, contender)(WORKLOADS[name], batch, Path(folder))
            calls = [(call, 0.0 if call.times_itself else _error(name, call)) for call in prepared]
        ready.wait()
        with turn, _reported(f"timing {contender} for {name}"):
            for call, error in calls:
                row = results.setdefault((name, call.batch), {})
                if call.times_itself:
                    row[call.name] = call.run() * 1e3
                else:
                    row[call.name] = time_calls(call.run, SECONDS).median_ms / call.count
                row[f"{call.name} error"] = error
        ready.wait()  # Nobody tears down while another is being timed.
    return results


@contextlib.contextmanager
def _reported(step: str) -> Iterator[None]:
    """A contender that fails leaves its cells empty, and the others go on."""
    start = time.perf_counter()
    try:
        yield
    except Exception:
        print(f"FAILED {step}:\n{traceback.format_exc()}", file=sys.stderr)
    print(f"{time.perf_counter() - start:.0f} s {step}", file=sys.stderr)


def _error(name: str, call: contenders.Call) -> float:
    output = call.run()
    if not call.checked:
        return 0.0
    output = output.cpu().numpy() if torch.is_tensor(output) else output
    workload = WORKLOADS[name]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = workload.model().cuda()(*contenders.on_gpu(workload, call.batch).values())
    return compare("output", output, expected.cpu().numpy(), TOLERANCE).error


def link_rate() -> float:
    """Bytes a millisecond from pinned memory."""
    host = torch.empty(1 << 28, dtype=torch.uint8).pin_memory()
    device = host.cuda()
    return host.nbytes / time_calls(lambda: device.copy_(host), SECONDS).median_ms


def table(results: Results, columns: dict[str, Any]) -> None:
    """A Markdown table. Each column is a key of the rows, or a pair of keys whose ratio it is."""
    print(f"\n| model | batch | {' | '.join(columns)} |\n|---|--:|{'--:|' * len(columns)}")
    ratios: dict[str, list[float]] = {title: [] for title in columns}
    for (name, batch), row in results.items():
        cells = []
        for title, key in columns.items():
            if isinstance(key, tuple) and all(part in row for part in key):
                ratios[title].append(row[key[0]] / row[key[1]])
                cells.append(f"{ratios[title][-1]:.2f}x")
            else:
                cells.append(f"{row[key]:.3f}" if key in row else "")
        print(f"| {WORKLOADS[name].title} | {batch} | {' | '.join(cells)} |")
    means = (f"**{statistics.geometric_mean(r):.2f}x**" if r else "" for r in ratios.values())
    print(f"| geometric mean | | {' | '.join(means)} |")


def report(results: Results) -> None:
    rate = link_rate()
    print(
        f"{torch.cuda.get_device_name()}, {contenders.tensorrt().title}, torch {torch.__version__}"
    )
    print(f"Medians in ms. Pinned memory reaches the GPU at {rate / 1e6:.0f} GB/s.")
    for (name, batch), row in results.items():
        workload = WORKLOADS[name]
        shapes = [*workload.inputs.values(), workload.output]
        row["link"] = sum(4 * batch * np.prod(shape) for shape in shapes) / rate
        row["overhead"] = row.get("gpu", np.nan) - row.get("replay", np.nan)
    table(results, {
        "PyTorch FP32": "pytorch", "torch.compile": "compile", "plain": "plain",
        "plain + graph": "plain+graph", "trtsmith": "gpu", "its graph alone": "replay",
        "against plain": ("plain", "gpu"), "against torch.compile": ("compile", "gpu"),
    })  # fmt: skip
    table(results, {
        "Polygraphy": "polygraphy", "trtsmith": "host", "`map`": "map", "compute": "replay",
        "link": "link", "call against Polygraphy": ("polygraphy", "host"),
        "`map` against Polygraphy": ("polygraphy", "map"),
    })  # fmt: skip
    print()
    for (name, _), row in results.items():
        if "same engine" in row:
            ratio = row["same engine"] / row["host"]
            print(f"{name}: Polygraphy on our engine {row['same engine']:.3f}, {ratio:.2f}x ours")
        if "load" in row:
            here, anew = row["load"], row["load, new process"]
            print(f"{name}: load to first result {here:.0f}, or {anew:.0f} in a new process")
    print(f"Most added to a graph's replay: {max(row['overhead'] for row in results.values()):.3f}")


def main(names: list[str]) -> int:
    jobs = [(name, contender, 0) for name in names for contender in ("ours", "plain")]
    jobs += [(name, "pytorch", batch) for name in names for batch in WORKLOADS[name].batches]
    results: Results = {(name, batch): {} for name in names for batch in WORKLOADS[name].batches}
    spawn = multiprocessing.get_context("spawn")
    with (
        spawn.Manager() as shared,
        concurrent.futures.ProcessPoolExecutor(len(jobs), spawn) as pool,
    ):
        ready, turn = shared.Barrier(len(jobs)), shared.Lock()
        for future in [pool.submit(measure, *job, ready, turn) for job in jobs]:
            for key, row in future.result().items():
                results[key] |= row
    report(results)
    errors: dict[str, float] = {}
    for row in results.values():
        errors |= {k: max(v, errors.get(k, 0)) for k, v in row.items() if k.endswith("error") and v}
    print("Largest", ", ".join(f"{key} {value:.1e}" for key, value in errors.items()))
    return int(max(errors.values()) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(WORKLOADS)))
