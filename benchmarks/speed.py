"""trtsmith beside plain TensorRT, Polygraphy, PyTorch and torch.compile, on one GPU in one run.

Usage: python benchmarks/speed.py [--patience SECONDS] [--without CONTENDER]... [WORKLOAD...]

`untouched` and `studied` stand for the sets in `architectures.py`. Their random weights
make some of them amplify any rounding, so they get a loose tolerance, and the errors are shown.

The contenders prepare side by side. Once all are ready they are timed one at a time.
Every result is checked against PyTorch in true FP32. Needs torch, polygraphy and ultralytics.
"""

import argparse
import contextlib
import faulthandler
import functools
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from concurrent import futures
from pathlib import Path
from typing import Any

import contenders
import numpy as np
import psutil
import staging
import torch
import workloads
from architectures import STUDIED, UNTOUCHED

from trtsmith.core.timing import time_calls
from trtsmith.verification.compare import compare

HALVES = {"untouched": UNTOUCHED, "studied": STUDIED}
WORKLOADS = workloads.WORKLOADS | UNTOUCHED | STUDIED
OTHERS = "expert", "pytorch", "plain", "autotuned"
ROUNDS, SECONDS = 3, 0.12
TOLERANCE = 1e-2

Results = dict[tuple[str, int], dict[str, float]]
Job = tuple[str, str, int]  # A workload, a contender and a batch.
Teams = dict[futures.ProcessPoolExecutor, dict[Job, futures.Future]]


_prepared: list[tuple[contenders.Call, float]] = []  # In each contender's process.


def prepare(name: str, contender: str, batch: int, folder: Path) -> None:
    faulthandler.enable()
    if contender != "ours":  # Only our build has a time limit, so it gets the cores first.
        psutil.Process().nice(8 if contender == "autotuned" else 3)
    torch.set_grad_enabled(False)
    torch.set_num_threads(2)
    if not _prepared:
        torch.cuda.set_stream(torch.cuda.Stream())
    start = time.perf_counter()
    for call in getattr(contenders, contender)(WORKLOADS[name], batch, folder):
        _prepared.append((call, 0.0 if call.times_itself else _error(name, call)))
    print(
        f"{name}: {contender} is ready after {time.perf_counter() - start:.0f} s", file=sys.stderr
    )


def measure(name: str) -> Results:
    """The calls take turns, so that a drift of the clocks falls on all alike."""
    times: list[list[float]] = [[] for _ in _prepared]
    for turn in range(ROUNDS):
        for (call, _), found in zip(_prepared, times, strict=True):
            if not call.times_itself:
                found.append(time_calls(call.run, SECONDS).median_ms / call.count)
            elif not turn:
                found.append(call.run() * 1e3)
    results: Results = {}
    for (call, error), found in zip(_prepared, times, strict=True):
        row = results.setdefault((name, call.batch), {})
        row[call.name], row[f"{call.name} error"] = statistics.median(found), error
    return results


def _error(name: str, call: contenders.Call) -> float:
    output = call.run()
    if not call.checked:
        return 0.0
    output = output.cpu().numpy() if torch.is_tensor(output) else output
    return compare("output", output, _expected(name, call.batch), TOLERANCE).error


@functools.cache
def _expected(name: str, batch: int) -> np.ndarray:
    workload = WORKLOADS[name]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return workload.model().cuda()(*contenders.on_gpu(workload, batch).values()).cpu().numpy()


def link_rate() -> float:
    """Bytes a millisecond from pinned memory."""
    host = torch.empty(1 << 28, dtype=torch.uint8).pin_memory()
    device = host.cuda()
    return host.nbytes / time_calls(lambda: device.copy_(host), SECONDS).median_ms


def host_rate(traffic: float = 0) -> float:
    """Bytes a millisecond into pinned memory, by the best number of threads that never rest.

    With the link's rate as `traffic`, the link is kept busy both ways meanwhile.
    """
    source, rates = np.ones(staging.UNCACHED, np.uint8), []
    target, up, down = (torch.from_numpy(source).pin_memory() for _ in range(3))
    copies = (up.cuda(), up), (down, down.cuda())
    lasting = math.ceil(1.5 * staging.SECONDS * 1e3 * traffic / source.nbytes)
    for count in (4, 8, 12, 16):
        for to, origin in copies:
            with torch.cuda.stream(torch.cuda.Stream()):
                for _ in range(lasting):
                    to.copy_(origin, non_blocking=True)
        rates.append(staging.sustained_rate(source, target.numpy(), 8 << 20, count))
        torch.cuda.synchronize()
    return max(rates) / 1e3


def table(results: Results, columns: dict[str, Any], style: str = ".3f") -> None:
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
                cells.append(f"{row[key]:{style}}" if key in row else "")
        print(f"| {WORKLOADS[name].title} | {batch} | {' | '.join(cells)} |")
    means = (f"**{statistics.geometric_mean(r):.2f}x**" if r else "" for r in ratios.values())
    if any(ratios.values()):
        print(f"| geometric mean | | {' | '.join(means)} |")
        print(f"| worst | | {' | '.join(f'{min(r):.2f}x' if r else '' for r in ratios.values())} |")


def report(results: Results) -> None:
    rate = link_rate()
    print(
        f"{torch.cuda.get_device_name()}, {contenders.tensorrt().title}, torch {torch.__version__}"
    )
    print(f"Medians in ms. Pinned memory reaches the GPU at {rate / 1e6:.0f} GB/s.")
    for row in results.values():  # torch.compile counts in the faster of its two modes.
        if times := [row[mode] for mode in ("compile", "autotune") if mode in row]:
            row["faster mode"] = min(times)
    for half in HALVES.values():
        if rows := {key: row for key, row in results.items() if key[0] in half}:
            table(rows, {
                "torch.compile": "compile", "max-autotune": "autotune", "plain": "plain",
                "expert": "expert", "trtsmith": "gpu", "against plain": ("plain", "gpu"),
                "against the expert": ("expert", "gpu"),
                "against torch.compile": ("faster mode", "gpu"),
            })  # fmt: skip
            checked = "compile", "autotune", "plain", "expert", "gpu"
            table(rows, {f"{key} error": f"{key} error" for key in checked}, ".1e")
    if not (results := {key: row for key, row in results.items() if WORKLOADS[key[0]].output}):
        return
    copying, contended = host_rate(), host_rate(traffic=rate)
    print(f"\nThe host copies {copying / 1e6:.0f} GB/s at best, and {contended / 1e6:.0f}", end=" ")
    print("while the link is busy both ways.")
    for (name, batch), row in results.items():
        workload = WORKLOADS[name]
        shapes = [*workload.inputs.values(), workload.output]
        row["link"] = sum(4 * batch * np.prod(shape) for shape in shapes) / rate
        row["copy"] = sum(4 * batch * np.prod(shape) for shape in shapes[:-1]) / copying
        row["limit"] = max(row.get("replay", 0), row["link"])
        row["host's limit"] = max(row["limit"], row["copy"])
        row["overhead"] = row.get("gpu", np.nan) - row.get("replay", np.nan)
    table(results, {
        "PyTorch FP32": "pytorch", "torch.compile": "faster mode", "plain": "plain",
        "plain + graph": "plain+graph", "expert": "expert", "trtsmith": "gpu",
        "its graph alone": "replay", "against plain": ("plain", "gpu"),
        "against the expert": ("expert", "gpu"), "against torch.compile": ("faster mode", "gpu"),
    })  # fmt: skip
    table(results, {
        "Polygraphy": "polygraphy", "trtsmith": "host", "`map`": "map", "compute": "replay",
        "link": "link", "host's copy": "copy", "call against Polygraphy": ("polygraphy", "host"),
        "`map` over compute or link": ("map", "limit"), "over all three": ("map", "host's limit"),
    })  # fmt: skip
    errors = "compile", "plain", "plain+graph", "expert", "polygraphy", "gpu", "host", "map"
    table(results, {f"{key} error": f"{key} error" for key in errors}, ".1e")
    print()
    for (name, _), row in results.items():
        if "same engine" in row:
            ratio = row["same engine"] / row["host"]
            print(f"{name}: Polygraphy on our engine {row['same engine']:.3f}, {ratio:.2f}x ours")
        if "load" in row:
            here, anew = row["load"], row["load, new process"]
            print(f"{name}: load to first result {here:.0f}, or {anew:.0f} in a new process")
    added = ", ".join(f"{row['overhead'] * 1e3:.0f}" for row in results.values())
    print(f"Microseconds that a call adds to its graph's replay, by row: {added}")


def _teams(name: str, without: list[str]) -> list[list[Job]]:
    """List the jobs of each process. More processes would not fit the memory."""
    batches = WORKLOADS[name].batches
    usual = [(name, contender, batch) for contender in ("expert", "pytorch") for batch in batches]
    slow = ([(name, "autotuned", batch)] for batch in batches)
    teams = [[(name, "ours", 0)], [*usual, (name, "plain", 0)], *slow]
    return [kept for jobs in teams if (kept := [job for job in jobs if job[1] not in without])]


def _tell_of_failure(job: Job, preparation: futures.Future) -> None:
    if error := preparation.exception():  # Its cells stay empty, and the others go on.
        print(f"FAILED {job}:", *traceback.format_exception(error), file=sys.stderr)


def _wait_for(teams: Teams, seconds: float | None, ending: tuple[str, ...]) -> None:
    """Then end the processes of those contenders that are not ready."""
    futures.wait([each for jobs in teams.values() for each in jobs.values()], seconds)
    for worker, jobs in teams.items():
        if late := [job for job, each in jobs.items() if job[1] in ending and not each.done()]:
            print(f"TOO LATE: {late}", file=sys.stderr)
            for process in map(psutil.Process, worker._processes):
                for each in (*process.children(recursive=True), process):
                    with contextlib.suppress(psutil.Error):
                        each.kill()


def main(names: list[str], patience: float | None, without: list[str]) -> int:
    results: Results = {(name, batch): {} for name in names for batch in WORKLOADS[name].batches}
    spawn, failed, teams = multiprocessing.get_context("spawn"), False, {}
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with contextlib.ExitStack() as stack:
        for jobs in (jobs for name in names for jobs in _teams(name, without)):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            worker = stack.enter_context(futures.ProcessPoolExecutor(1, spawn))
            teams[worker] = {job: worker.submit(prepare, *job, folder) for job in jobs}
            for job, each in teams[worker].items():
                each.add_done_callback(functools.partial(_tell_of_failure, job))
        _wait_for(teams, patience, ending=("autotuned",))
        _wait_for(teams, patience and patience / 4, ending=("ours", *OTHERS))
        for worker, jobs in teams.items():
            failed |= any(each.exception() for each in jobs.values())
            try:
                for key, row in worker.submit(measure, next(iter(jobs))[0]).result().items():
                    results[key] |= row
                    print(key, row, file=sys.stderr)
            except Exception as error:
                failed = True
                print(f"NOT TIMED {[*jobs]}: {error!r}", file=sys.stderr)
        report(results)
    for (name, _), row in results.items():
        allowed = TOLERANCE if WORKLOADS[name].output else contenders.LOOSE_TOLERANCE
        failed |= any(error > allowed for key, error in row.items() if "error" in key)
    return int(failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", default=list(workloads.WORKLOADS))
    parser.add_argument(
        "--patience", type=float, help="seconds for max-autotune; others get a quarter more"
    )
    parser.add_argument("--without", action="append", default=[], choices=OTHERS)
    asked = parser.parse_args()
    named = [each for name in asked.names for each in HALVES.get(name, [name])]
    sys.exit(main(named, asked.patience, asked.without))
