"""Build trained models with real data and default options, and print a table of the verdicts.

Each build has a process of its own and a cold cache, and only the call of `trtsmith.build` is
timed. The agreement is the task's own measure, on other samples. It is the engine's where there is
a GPU, and else that of the graph that TensorRT was given.

Preparing the models needs torch, transformers, diffusers, scikit-image, scikit-learn, the files of
rapidocr-onnxruntime 1.4.4 and magika 1.0.3, timm, and espeak-ng. A prepared folder needs no
network. To run, the OCR models, magika and ddpm-onnx need none of those packages.
"""

import argparse
import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cold_process
from strangers import MODELS

import trtsmith
from trtsmith.runtime.cuda import find_gpu

_COLUMNS = ["model", "precision", "verdict", "seconds", "narrow", "agreement on other samples"]
_PLAIN_COLUMNS = ["plain seconds", "ratio"]
_CORES_OF_AN_AGREEMENT = 3


@dataclass(frozen=True)
class Job:
    name: str
    precision: str
    folder: Path  # The model's own.
    scratch: Path
    layer_seconds: float | None = None
    tolerance: float | None = None


@dataclass(frozen=True)
class Outcome:
    verdict: str
    seconds: float | None = None
    narrow_share: float | None = None  # Only if the build passed.

    @property
    def passed(self) -> bool:
        return self.narrow_share is not None


def build(job: Job) -> Outcome:
    model = MODELS[job.name]
    source, data = model.source(job.folder), model.batches(job.folder, "data")
    start = time.perf_counter()
    try:
        result = trtsmith.build(
            source,
            job.scratch / "model.engine",
            shapes=model.shapes,
            data=data,
            precision=job.precision,
            layer_seconds=job.layer_seconds,
            tolerance=job.tolerance,
            save_onnx=job.scratch / "given.onnx",
        )
    except trtsmith.TrtsmithError as error:
        seconds = time.perf_counter() - start
        failure = _failure(job, error)
        verification = getattr(error, "verification", None)
        return Outcome(f"refused, {_findings(verification)}" if verification else failure, seconds)
    seconds = time.perf_counter() - start
    return Outcome(f"passed, {_findings(result.verification)}", seconds, result.mix.narrow_share)


def agreement(job: Job) -> str:
    model = MODELS[job.name]
    with trtsmith.load(job.scratch / ("model.engine" if find_gpu() else "given.onnx")) as result:
        return model.wording.format(model.score(result, job.folder))


def plain_seconds(job: Job) -> float:
    import plain_pipeline

    model = MODELS[job.name]
    inputs = plain_pipeline.corners(model.shapes, model.batches(job.folder, "data")[0])
    return plain_pipeline.seconds(model.source(job.folder), inputs, job.scratch)


def _findings(verification: Any) -> str:
    executed = "executed" if verification.engine_executed else "not executed"
    return f"error {verification.error:.1e}, engine {executed}"


def _failure(job: Job, error: Exception) -> str:
    """Print the whole message to standard error, and return its start as a cell."""
    message = f"{type(error).__name__}: {error}"
    print(f"{job.name} in {job.precision}: {message}", file=sys.stderr)
    return "failed, " + " ".join(message.replace("|", "/").split())[:120]


def _logged(step: Callable[[Job], Any], job: Job) -> Any:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Standard output is for the table.
    logging.basicConfig(format=f"%(asctime)s {job.name} {job.precision}: %(message)s")
    logging.getLogger("trtsmith").setLevel(logging.INFO)
    return step(job)


def apart(step: Callable[[Job], Any], job: Job, on_failure: Callable[[str], Any] = str) -> Any:
    """Run a step in a fresh process. Whatever goes wrong there becomes a cell."""
    caches = job.scratch / ("plain" if step is plain_seconds else "ours")
    try:
        found = cold_process.call(caches, _logged, step, job)
    except Exception as error:
        found = on_failure(_failure(job, error))
    print(f"{job.name} {job.precision}: {step.__name__} gave {found}", file=sys.stderr)
    return found


def rows(jobs: list[Job], at_once: int, plain: bool) -> Iterator[list[str]]:
    """Build all, then time all plainly, and then measure the agreements."""

    def each(step: Callable[[Job], Any], width: int) -> list[Any]:
        with ThreadPoolExecutor(width) as threads:
            return list(threads.map(step, jobs))

    outcomes = dict(zip(jobs, each(lambda job: apart(build, job, Outcome), at_once), strict=True))
    baselines = each(lambda job: apart(plain_seconds, job) if plain else None, at_once)
    spare = max(1, (os.cpu_count() or 1) // _CORES_OF_AN_AGREEMENT)
    scores = each(lambda job: apart(agreement, job) if outcomes[job].passed else "", spare)
    for (job, built), baseline, score in zip(outcomes.items(), baselines, scores, strict=True):
        cells = [job.name, job.precision, built.verdict]
        cells.append("" if built.seconds is None else f"{built.seconds:.1f}")
        cells += [f"{built.narrow_share:.1%}" if built.passed else "", score]
        if plain:
            timed = isinstance(baseline, float)
            cells.append(f"{baseline:.1f}" if timed else baseline)
            cells.append(f"{built.seconds / baseline:.1f}" if timed and built.passed else "")
        yield cells


def _print_row(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--folder", type=Path, default="models", help="where models are kept")
    parser.add_argument("--precision", help="one precision for every model")
    parser.add_argument("--jobs", type=int, default=1, help="builds at once; they slow each other")
    parser.add_argument("--prepare", action="store_true", help="only fill the folder")
    parser.add_argument(
        "--plain", action="store_true", help="also time a plain pipeline, and time no layers"
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.models if name not in MODELS]:
        parser.error(f"There is no model {unknown[0]!r}. Choose from {', '.join(MODELS)}.")
    if arguments.jobs < 1:
        parser.error("--jobs must be 1 or more.")
    if arguments.plain and not find_gpu():
        parser.error("--plain runs engines, so it needs a GPU. Leave it out here.")
    return arguments


def main() -> None:
    arguments = _arguments()
    listed = [name for name, model in MODELS.items() if model.listed or arguments.prepare]
    names = arguments.models or listed
    for name in names:
        MODELS[name].prepare(arguments.folder / name)
    if arguments.prepare:
        return
    chosen = [arguments.precision] if arguments.precision else None
    columns = _COLUMNS + _PLAIN_COLUMNS if arguments.plain else _COLUMNS
    timing = 0 if arguments.plain else None
    with tempfile.TemporaryDirectory() as scratch:
        jobs = [
            Job(name, each, arguments.folder / name, Path(tempfile.mkdtemp(dir=scratch)), timing)
            for name in names
            for each in chosen or MODELS[name].precisions
        ]
        for cells in [
            columns,
            ["---"] * len(columns),
            *rows(jobs, arguments.jobs, arguments.plain),
        ]:
            _print_row(cells)


if __name__ == "__main__":
    main()
