"""Time whole jobs, from the files to the answers, beside the script that a user would have.

Usage: python benchmarks/jobs.py [--folder KEPT] [JOB ...]

Each side runs three times, and its best counts. Both must give the same answers. It needs a
GPU; the extras torch, hub, video and gpu-jpeg; timm, sentence-transformers, ultralytics and
scikit-image.
"""

import argparse
import importlib
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cold_process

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


def main(jobs: list[str], folder: Path) -> bool:
    folder.mkdir(exist_ok=True)
    caches = folder / "caches"
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda job: cold_process.call(caches, prepare, job, folder), jobs))
    print(f"On {len(os.sched_getaffinity(0))} cores.\n")
    print("| job | against | ours, s | theirs, s | speed-up | floor | agreement |")
    print("|---|---|--:|--:|--:|--:|---|", flush=True)
    verdicts = [cold_process.call(caches, measure, job, folder) for job in jobs]
    return all(verdicts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", default=JOBS, metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--folder", type=Path, help="keep the data and the engines here")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(given.jobs, given.folder or Path(scratch)) else 1)
