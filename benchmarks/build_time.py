"""Time a default build that times nothing, beside a plain export, build and first runs.

The networks are PyTorch modules from `speed.py`, at the tolerance that their random weights need.
Each side has a process of its own and a cold cache. It needs a GPU.
"""

import argparse
import inspect
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cold_process
import plain_pipeline
import torch
from contenders import LOOSE_TOLERANCE
from speed import WORKLOADS

import trtsmith


def by_parameter(module: torch.nn.Module, arrays: dict[str, Any]) -> dict[str, Any]:
    """Name the arrays as `forward` does, since some workloads name them only for their export."""
    names = list(inspect.signature(module.forward).parameters)
    return arrays if set(arrays) <= set(names) else dict(zip(names, arrays.values(), strict=False))


def ours(name: str, scratch: Path) -> float:
    workload = WORKLOADS[name]
    module = workload.model()
    data, start = by_parameter(module, workload.arrays(8)), time.perf_counter()
    options = {"batch": workload.batch_range, "tolerance": LOOSE_TOLERANCE, "layer_seconds": 0}
    trtsmith.build(module, scratch / "model.engine", data=data, **options)
    return time.perf_counter() - start


def plain(name: str, scratch: Path) -> float:
    workload = WORKLOADS[name]
    module = workload.model()
    batches = [by_parameter(module, workload.arrays(batch)) for batch in workload.batch_range]
    corners = [{key: torch.from_numpy(array) for key, array in each.items()} for each in batches]
    return plain_pipeline.seconds(module, corners, scratch)


def apart(side: Callable[[str, Path], float], name: str) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        return cold_process.call(Path(scratch), side, name, Path(scratch))


def main(names: list[str], at_once: int) -> None:
    with ThreadPoolExecutor(at_once) as threads:
        times = [list(threads.map(apart, [side] * len(names), names)) for side in (ours, plain)]
    print("| model | seconds | plain seconds | ratio |\n|---|--:|--:|--:|")
    for name, taken, usual in zip(names, *times, strict=True):
        print(f"| {name} | {taken:.0f} | {usual:.0f} | {taken / usual:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", metavar="NETWORK")
    parser.add_argument("--jobs", type=int, default=1, help="builds at once; they slow each other")
    asked = parser.parse_args()
    main(asked.names, asked.jobs)
