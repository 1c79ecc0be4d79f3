"""Time whole jobs, from the files to the answers, beside the script that a user would have.

Usage: python benchmarks/jobs.py [--folder KEPT] [JOB ...]

Each side runs three times, or twice for eight videos, and its best counts.
Both must give the same answers. Then the command
`run` is timed with empty caches, and its memory is measured on ten times the data. It needs a
GPU; the extras torch, hub, video and gpu-jpeg; timm, sentence-transformers, ultralytics and
scikit-image.
"""

import argparse
import contextlib
import importlib
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cold_process
import psutil

JOBS = ("texts", "photos", "videos")


def prepare(job: str, folder: Path) -> None:
    if not (folder / f"{job}.engine").exists():
        importlib.import_module(f"whole_jobs.{job}").prepare(folder)


def measure(job: str, folder: Path) -> bool:
    passed = True
    for row in importlib.import_module(f"whole_jobs.{job}").rows(folder):
        speedup = row.theirs / row.ours
        times = f"{row.ours:.2f} | {row.theirs:.2f} | {speedup:.1f}x | {row.floor:g}x"
        print(f"| {row.job} | {row.peer} | {times} | {row.agreement} |", flush=True)
        passed &= speedup >= row.floor and row.agrees
    return passed


def command(job: str, folder: Path, size: int) -> tuple[float, float]:
    """Return the seconds and the peak megabytes of `trtsmith run`, as on a new machine."""
    data = folder / importlib.import_module(f"whole_jobs.{job}").SIZES[size]
    with tempfile.TemporaryDirectory() as scratch:
        words = ["run", folder / f"{job}.engine", "--data", data, "-o", Path(scratch, "out.npz")]
        caches = {"TRTSMITH_CACHE": scratch, "CUDA_CACHE_PATH": scratch}
        start, peak = time.perf_counter(), 0
        with psutil.Popen(
            [sys.executable, "-m", "trtsmith", *words],
            env=os.environ | caches,
            stdout=subprocess.DEVNULL,
        ) as child:
            while child.poll() is None:
                with contextlib.suppress(psutil.NoSuchProcess):
                    peak = max(peak, child.memory_info().rss)
                time.sleep(0.01)
        if child.returncode:
            raise subprocess.CalledProcessError(child.returncode, words)
        return time.perf_counter() - start, peak / 1e6


def footprints(jobs: list[str], folder: Path) -> None:
    print("\n| job | a first `run`, s | its peak memory, MB | on ten times the data |")
    print("|---|--:|--:|--:|")
    firsts = [command(job, folder, 0) for job in jobs]
    with ThreadPoolExecutor() as pool:
        larger = list(pool.map(lambda job: command(job, folder, 1)[1], jobs))
    for job, (seconds, peak), more in zip(jobs, firsts, larger, strict=True):
        print(f"| {job} | {seconds:.1f} | {peak:.0f} | {more:.0f} |", flush=True)


def main(jobs: list[str], folder: Path) -> bool:
    folder.mkdir(exist_ok=True)
    caches = folder / "caches"
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda job: cold_process.call(caches, prepare, job, folder), jobs))
    print(f"On {len(os.sched_getaffinity(0))} cores.\n")
    print("| job | against | ours, s | theirs, s | speed-up | floor | agreement |")
    print("|---|---|--:|--:|--:|--:|---|", flush=True)
    verdicts = [cold_process.call(caches, measure, job, folder) for job in jobs]
    footprints(jobs, folder)
    return all(verdicts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", default=JOBS, metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--folder", type=Path, help="keep the data and the engines here")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(given.jobs, given.folder or Path(scratch)) else 1)
