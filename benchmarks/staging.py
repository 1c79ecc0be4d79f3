"""Finds what limits `map` on large host arrays: the host's memory, the link, or our staging.

    python benchmarks/staging.py [X.engine ...]

Without a GPU it measures only the host, on plain memory. Without an engine it builds one that
computes next to nothing, so that the copies are all that shows. Sources and targets are taken in
turn from more memory than a CPU caches, as real batches are.
"""

import argparse
import concurrent.futures
import contextlib
import ctypes
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx

import trtsmith
from trtsmith.core.shapes import at_batch, batch_size, corner
from trtsmith.runtime import memory
from trtsmith.runtime.cuda import check, driver, find_gpu, primary_context
from trtsmith.runtime.engine import Engine

SIZES = tuple(size << 20 for size in (1, 2, 4, 8, 32))
UNCACHED = 512 << 20
SECONDS = 0.08  # For each figure.
GOAL = 1.3
IDLE_MODEL = """<ir_version: 8, opset_import: ["" : 17]>
    idle (float[N,3,224,224] x) => (float[N,3,1,1] y) { y = GlobalAveragePool(x) }"""
IDLE_BATCHES = 4, 8, 14  # 2.4, 4.8 and 8.4 MB.


def median_seconds(work: Callable[[], object]) -> float:
    work()
    times, end = list[float](), time.perf_counter() + SECONDS
    while len(times) < 5 or time.perf_counter() < end:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def pieces_of(source: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return itertools.cycle(
        [source[at : at + size] for at in range(0, len(source) - size + 1, size)]
    )


def print_table(title: str, headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(f"\n{title}\n")
    for row in (headers, ["--:"] * len(headers), *rows):
        print("|", " | ".join(f"{x:.2f}" if isinstance(x, float) else str(x) for x in row), "|")


def sustained_rate(source: np.ndarray, target: np.ndarray, size: int, threads: int) -> float:
    """Return the bytes a second that threads copy when each has its own arrays, and never rests."""

    def copy(index: int) -> int:
        sides = (pieces_of(np.array_split(x, threads)[index], size) for x in (target, source))
        pairs, count = zip(*sides, strict=True), 0
        while time.perf_counter() < end:
            ctypes.memmove(*(piece.ctypes.data for piece in next(pairs)), size)
            count += 1
        return count

    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        end = (start := time.perf_counter()) + SECONDS
        return size * sum(pool.map(copy, range(threads))) / (time.perf_counter() - start)


def shared_rate(source: np.ndarray, target: np.ndarray, size: int, threads: int) -> float:
    """Return the bytes a second when threads are woken to share each array, as in staging."""
    pieces, places, step = pieces_of(source, size), pieces_of(target, size), size // threads

    def copy() -> None:
        start, to = next(pieces).ctypes.data, next(places).ctypes.data
        others = range(step, step * threads, step)
        helpers = [pool.submit(ctypes.memmove, to + at, start + at, step) for at in others]
        ctypes.memmove(to, start, step)
        for helper in helpers:
            helper.result()

    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        return step * threads / median_seconds(copy)


def measure_host(source: np.ndarray, target: np.ndarray, counts: Sequence[int]) -> float:
    """Print the host's rates, and return the best."""
    best, headers = 0.0, ["MiB", *(f"{count} threads" for count in counts)]
    for title, rate in (("never rest", sustained_rate), ("share each array", shared_rate)):
        rates = [[rate(source, target, size, count) / 1e9 for count in counts] for size in SIZES]
        rows = [[size >> 20, *row] for size, row in zip(SIZES, rates, strict=True)]
        print_table(f"The host's copies in GB/s, by threads that {title}:", headers, rows)
        best = max(best, *map(max, rates))
    return best * 1e9


def measure_link(source: np.ndarray, pinned: np.ndarray) -> tuple[float, float]:
    """Print the rate of each way to the GPU. Return the link's best, up and down."""
    stream = check(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    buffer, host = memory.DeviceBuffer(), pinned.ctypes.data
    buffer.resize(max(SIZES))

    def up(array: np.ndarray) -> None:
        check(driver.cuMemcpyHtoDAsync(buffer.address, host, array.nbytes, stream))

    def down(array: np.ndarray) -> None:
        check(driver.cuMemcpyDtoHAsync(host, buffer.address, array.nbytes, stream))

    def staged(array: np.ndarray) -> None:
        memory.upload(array, pinned[: array.nbytes], host, buffer.address, stream)

    def on_one_thread(array: np.ndarray) -> None:
        ctypes.memmove(host, array.ctypes.data, array.nbytes)
        up(array)

    def by_the_driver(array: np.ndarray) -> None:
        check(driver.cuMemcpyHtoDAsync(buffer.address, array.ctypes.data, array.nbytes, stream))

    def rate(send: Callable[[np.ndarray], None], size: int) -> float:
        pieces = pieces_of(source, size)
        seconds = median_seconds(
            lambda: (send(next(pieces)), check(driver.cuStreamSynchronize(stream)))
        )
        return size / seconds / 1e9

    ways = up, down, staged, on_one_thread, by_the_driver
    rows = [[size >> 20, *(rate(way, size) for way in ways)] for size in SIZES]
    buffer.free()
    check(driver.cuStreamDestroy(stream))
    headers = "MiB", "pinned, up", "pinned, down", "our staging", "one thread's", "the driver's"
    print_table("Transfers in GB/s, to the end of each:", headers, rows)
    return max(row[1] for row in rows) * 1e9, max(row[2] for row in rows) * 1e9


def measure_map(
    path: Path, batches: Sequence[int], link: tuple[float, float], host: float
) -> Iterator[list[object]]:
    with trtsmith.load(path, sizes=()) as engine:
        profiles = engine.profiles
        for batch in batches or [batch_size(profiles, corner(profiles[0], "opt"))]:
            shapes = at_batch(profiles, batch)
            inputs = {spec.name: np.ones(shapes[spec.name], spec.dtype) for spec in engine.inputs}
            pinned = {name: engine.pinned(x.shape, x.dtype) for name, x in inputs.items()}
            for array in pinned.values():
                array[...] = 1
            up, down = (sum(x.nbytes for x in each.values()) for each in (inputs, engine(inputs)))
            count = min(max(UNCACHED // up, 12), 200)
            many = [{name: x.copy() for name, x in inputs.items()} for _ in range(count)]
            compute = statistics.median(engine._device_seconds(inputs, 20))
            transfer = max(up / link[0], down / link[1])
            taken, from_pinned = (seconds_in_map(engine, x) for x in (many, [pinned] * count))
            ratio, with_host = (taken / max(compute, transfer, more) for more in (0, up / host))
            verdict = "met" if ratio <= GOAL else "the host" if with_host <= GOAL else "missed"
            times = (each * 1e3 for each in (compute, transfer, up / host, from_pinned, taken))
            yield [path.name, batch, up / 1e6, *times, ratio, verdict]


def seconds_in_map(engine: Engine, batches: Sequence[dict[str, np.ndarray]]) -> float:
    return median_seconds(lambda: sum(1 for _ in engine.map(batches))) / len(batches)


def build_idle_engine(folder: Path) -> Path:
    onnx.save(onnx.parser.parse_model(IDLE_MODEL), source := folder / "idle.onnx")
    batch = ":".join(map(str, IDLE_BATCHES))
    options = {"precision": "fp32", "exact_budget": 0, "store_samples": "none"}
    return trtsmith.build(source, folder / "idle.engine", batch=batch, **options).path


def main(engines: Sequence[Path]) -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    counts = [count for count in (1, 2, 4, 8, 12, 16) if count <= (cores or 1)]
    source, gpu = np.ones(UNCACHED, np.uint8), find_gpu()
    print(f"{cores} cores, and {gpu.name if gpu else 'no GPU, so the target is plain memory'}.")
    if gpu is None:
        measure_host(source, np.ones_like(source), counts)
        return
    with primary_context(0), contextlib.closing(memory.PinnedPool(primary_context(0))) as pool:
        pinned, _ = pool.take(source.shape, source.dtype)
        host, link = measure_host(source, pinned, counts), measure_link(source, pinned)
    with tempfile.TemporaryDirectory() as folder:
        paths, batches = (
            engines or [build_idle_engine(Path(folder))],
            () if engines else IDLE_BATCHES,
        )
        rows = [row for path in paths for row in measure_map(path, batches, link, host)]
    times = "compute", "transfer", "the host's best copy", "map from pinned", "map"
    print_table(
        f"A batch in ms. The goal is {GOAL} times the larger of compute and transfer:",
        ["engine", "batch", "MB", *times, "ratio", "goal, or the limit"],
        rows,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", type=Path, help="Each runs at its optimal shapes.")
    main(parser.parse_args().engines)
