"""Times whole pipelines in eager FP16, with torch.compile, and with `trtsmith.accelerate`.

    python benchmarks/pipelines.py [NAME ...] [--device cpu] [--no-compile] [--json FILE]

Each contender of each pipeline prepares in a process of its own. One that is ready is timed at
once, while all others are suspended. `accelerate` decides by times too, so it is called again in
that quiet, with its engines from the cache. On the CPU this is a rehearsal, with small FP32 models.
"""

import argparse
import contextlib
import functools
import json
import logging
import os
import queue
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import torch
from new_pipelines import NEW_PIPELINES
from torch.utils._pytree import tree_map_only
from whole_pipelines import KNOWN_PIPELINES, Setting

import trtsmith
from trtsmith.core.resources import usable_cores
from trtsmith.core.staging import write_atomically

OURS, THEIRS, READY = "accelerate", "torch.compile", "ready"
PIPELINES = KNOWN_PIPELINES | NEW_PIPELINES


def milliseconds(run, seconds):
    """The median of at least five runs, after five more."""
    times = []
    while len(times) < 10 or sum(times[5:]) < seconds:
        began = time.perf_counter()
        run()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[5:]) * 1e3


def compiled(forward, mode):
    """A CUDA graph's next replay overwrites its results, so they are copied."""
    inner = torch.compile(forward, mode=mode)

    @functools.wraps(forward)
    def call(*args, **kwargs):
        torch.compiler.cudagraph_mark_step_begin()
        return tree_map_only(torch.Tensor, torch.clone, inner(*args, **kwargs))

    return call


@torch.no_grad()
def contend(name, contender, options, wait_for_quiet):
    torch.manual_seed(0)
    narrow = options.device != "cpu" or options.half
    pipeline = PIPELINES[name](Setting(options.device, torch.half if narrow else torch.float32))
    run, began = pipeline.run, time.monotonic()
    if contender == THEIRS:
        pipeline.before_compiling()
        for each in pipeline.networks:
            each.forward = compiled(each.forward, options.compile_mode)
        milliseconds(run, 0)
        prepared = time.monotonic() - began
        wait_for_quiet()
        return {"compile_ms": milliseconds(run, options.seconds), "compile_s": prepared}
    how = {"device": "cpu"} if options.device == "cpu" else {}
    run()  # A model that fills its attributes is then the same to both calls.
    with trtsmith.accelerate(pipeline.target, run, **how) as first:
        print(f"Beside the others:\n{first}", file=sys.stderr, flush=True)
    prepared = time.monotonic() - began
    wait_for_quiet()
    eager, began = milliseconds(run, options.seconds), time.monotonic()
    with trtsmith.accelerate(pipeline.target, run, **how) as result:
        again = time.monotonic() - began
        return {
            "about": pipeline.about,
            "eager_ms": eager,
            "accelerate_ms": milliseconds(run, options.seconds),
            "first_s": prepared,
            "again_s": again,
            "passed": result.passed,
            "engine_calls": sum(part.calls.on_engine for part in result.parts),
            "fallbacks": sum(sum(part.calls.fallbacks.values()) for part in result.parts),
            "table": str(result),
        }


def work(options):
    """Be one contender. Standard output carries only messages to the parent."""
    messages = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    logging.getLogger("trtsmith").setLevel(logging.INFO)

    def wait_for_quiet():
        print(json.dumps(READY), file=messages)
        if not sys.stdin.readline():
            sys.exit("The parent has ended.")

    print(
        json.dumps(contend(*options.names, options.worker, options, wait_for_quiet)), file=messages
    )


class Worker:
    def __init__(self, name, contender, options, news):
        self.name, self.contender, self.inbox = name, contender, queue.SimpleQueue()
        self.log = options.logs / f"{name}.{contender}.log"
        flags = [f"--device={options.device}", f"--seconds={options.seconds}"]
        flags += [f"--compile-mode={options.compile_mode}", *["--half"] * options.half]
        few = {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "2"}
        with self.log.open("w") as log:
            self.process = psutil.Popen(
                [sys.executable, __file__, name, f"--worker={contender}", *flags],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=few | dict(os.environ),
            )
        threading.Thread(target=self._listen, args=(news,), daemon=True).start()

    def _listen(self, news):
        self.process.stdout.readline()  # It is ready, or it has ended.
        news.put(self)
        self.inbox.put(json.loads(self.process.stdout.readline() or "null"))

    def measure(self):
        """Return its figures, or None if it has failed."""
        with contextlib.suppress(OSError):
            print(file=self.process.stdin, flush=True)
        return self.inbox.get()

    def signal(self, method):
        """Suspend, resume or kill it, with all that it has started."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in (self.process, *self.process.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    getattr(each, method)()


def report(worker, row):
    if worker.contender == THEIRS:
        print(f"{worker.name}: {THEIRS} {row['compile_ms']:.2f} ms", flush=True)
        return
    print(
        f"\n{worker.name}: {row['about']}\n{row['table']}\n"
        f"{worker.name}: eager {row['eager_ms']:.2f} ms, {OURS} {row['accelerate_ms']:.2f} ms, "
        f"{row['eager_ms'] / row['accelerate_ms']:.2f}x; {row['engine_calls']} calls on engines "
        f"and {row['fallbacks']} fallbacks; prepared in {row['first_s']:.0f} s, and again in "
        f"{row['again_s']:.0f} s\n",
        flush=True,
    )


def summarise(rows):
    print(
        f"\n| pipeline | eager, ms | {THEIRS}, ms | {OURS}, ms | on eager | on {THEIRS} | result |"
    )
    print("|---|--:|--:|--:|--:|--:|---|")
    gains = {"eager_ms": [], "compile_ms": []}
    for name, row in rows.items():
        cells = [f"{row[k]:.2f}" if k in row else "" for k in (*gains, "accelerate_ms")]
        for key, found in gains.items():
            known = key in row and "accelerate_ms" in row
            found += [row[key] / row["accelerate_ms"]] if known else []
            cells.append(f"{found[-1]:.2f}x" if known else "")
        verdict = {True: "passed", False: "FAILED", None: "not measured"}[row.get("passed")]
        print(f"| {' | '.join([name, *cells, verdict])} |")
    means = (
        f"{statistics.geometric_mean(g):.2f}x of {len(g)}" if g else "" for g in gains.values()
    )
    print(f"| geometric mean | | | | {' | '.join(means)} | |")


def compare(options):
    names, news = options.names or list(PIPELINES), queue.SimpleQueue()
    contenders = [OURS] if options.no_compile else [OURS, THEIRS]
    waiting = [(name, contender) for contender in contenders for name in names]
    rows, running, failed = {name: {} for name in names}, [], False
    deadline = time.monotonic() + options.limit
    options.logs.mkdir(parents=True, exist_ok=True)
    try:
        while waiting or running:
            while waiting and len(running) < options.at_once:
                running.append(Worker(*waiting.pop(0), options, news))
            if time.monotonic() > deadline:
                raise queue.Empty
            worker = news.get(timeout=max(deadline - time.monotonic(), 0))
            for other in set(running) - {worker}:
                other.signal("suspend")
            row = worker.measure()
            worker.signal("kill")
            running.remove(worker)
            for other in running:
                other.signal("resume")
            if row is None:
                last = "".join(worker.log.read_text().splitlines(keepends=True)[-12:])
                print(f"{worker.name}: {worker.contender} failed:\n{last}", flush=True)
                failed = True
                continue
            rows[worker.name] |= row
            report(worker, row)
            if options.json:
                write_atomically(options.json, json.dumps(rows, indent=1).encode())
    except queue.Empty:
        print("Out of time:", ", ".join(f"{each.name} ({each.contender})" for each in running))
        failed = True
    finally:
        for each in running:
            each.signal("kill")
    summarise(rows)
    return int(failed or not all(row.get("passed") for row in rows.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PIPELINES))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--half", action="store_true", help="Rehearse in FP16 too.")
    parser.add_argument("--no-compile", action="store_true", help="Leave torch.compile out.")
    parser.add_argument(
        "--compile-mode", default="reduce-overhead", help="The mode of torch.compile."
    )
    parser.add_argument("--seconds", type=float, default=1.0, help="How long each is timed.")
    parser.add_argument("--at-once", type=int, default=usable_cores(), help="How many prepare.")
    parser.add_argument("--limit", type=float, default=3600, help="Seconds until it gives up.")
    parser.add_argument("--logs", type=Path, default=Path("pipeline-logs"))
    parser.add_argument("--json", type=Path)
    parser.add_argument("--worker", choices=[OURS, THEIRS], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(PIPELINES):
        parser.error(f"There is no pipeline {unknown.pop()!r}. Choose from {', '.join(PIPELINES)}.")
    return work(options) if options.worker else compare(options)


if __name__ == "__main__":
    sys.exit(main())
