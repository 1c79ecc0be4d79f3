"""Plant seeded faults in trained models, and count those that `trtsmith.verify` catches.

Each fault goes into the model's FP16 graph, and is verified at the default options. Whether it
changes the task's result is measured apart, on other samples: its agreement must be under 99%, and
under that of every harmless rounding. The models are prepared as for `verdicts.py`.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
from planting import FAULTS, Planted, Site, Size, round_otherwise
from strangers import MODELS
from strangers.stranger import Arrays, Run, Stranger

import trtsmith

SHAPES = {  # Batches are small, to keep the run short.
    "ocr-direction": {"x": "1:2:4,3,48,192"},
    "ocr-recogniser": {"x": "1:2:4,3,48,160:320:640"},
    "ocr-detector": {"x": "1:1:2,3,96:384:640,96:384:640"},
    "dinov2": {"pixel_values": "1:2:4,3,224,224"},
}
ROUNDING = "rounding"
_UNCHANGED = 0.99


@dataclass(frozen=True)
class Trial:
    model: str
    kind: str
    words: str
    agreement: float
    refused: bool


def _in_batches(run: Run, size: int, always_full: bool) -> Run:
    """Split each call. A full batch is filled from the front, with repeats of its samples."""

    def split(inputs: Arrays) -> Arrays:
        count, pieces = len(next(iter(inputs.values()))), []
        for rows in np.split(np.arange(count), range(size, count, size)):
            filled = np.resize(rows[::-1], size)[::-1] if always_full else rows
            outputs = run({name: array[filled] for name, array in inputs.items()})
            pieces.append({name: array[-len(rows) :] for name, array in outputs.items()})
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}

    return split


def _sizes(model: Stranger, folder: Path, largest_batch: int) -> list[Size]:
    """List every batch size, and each length of a free axis that both sets of samples have."""

    def lengths(part: str) -> set[Size]:
        shapes = (next(iter(batch.values())).shape for batch in model.batches(folder, part))
        return {size for shape in shapes for size in enumerate(shape) if size[0]}

    axes = next(iter(model.shapes.values())).split(",")
    shared = sorted(size for size in lengths("data") & lengths("others") if ":" in axes[size[0]])
    return [(0, batch + 1) for batch in range(largest_batch)] + shared


def trials(name: str, folder: Path, each: int, seed: int, scratch: Path) -> Iterator[Trial]:
    model, shapes = MODELS[name], SHAPES[name]
    source, options = (
        model.source(folder),
        {"shapes": shapes, "data": model.batches(folder, "data")},
    )
    trtsmith.export(source, sound := scratch / "sound.onnx", precision="fp16", **options)
    largest = int(next(iter(shapes.values())).split(",")[0].split(":")[-1])
    sizes = _sizes(model, folder, largest)
    for kind in (ROUNDING, *FAULTS):
        planted: dict[Path, Planted] = {}
        for index in range(each):
            graph = ir.load(sound)
            chance = np.random.default_rng([seed, index, *f"{name} {kind}".encode()])
            planted[path := scratch / f"{index}.onnx"] = (
                round_otherwise(graph, chance)
                if kind == ROUNDING
                else FAULTS[kind](Site(graph, chance, sizes))
            )
            ir.save(graph, path)
        for found in trtsmith.verify(source, *planted, locate=False, **options).candidates:
            fault = planted[found.path]
            with trtsmith.load(found.path, device="cpu") as run, np.errstate(all="ignore"):
                batches = _in_batches(run, fault.batch or largest, fault.batch is not None)
                agreement = model.score(batches, folder)
            yield Trial(name, kind, fault.words, agreement, not found.verification.passed)


def table(done: list[Trial]) -> Iterator[str]:
    harmless = [trial for trial in done if trial.kind == ROUNDING]

    def changes(trial: Trial) -> bool:
        rounded = (each.agreement for each in harmless if each.model == trial.model)
        return trial.agreement < min(_UNCHANGED, *rounded)

    yield "| fault | planted | change the task's result | caught, of those | caught, of the rest |"
    yield "| --- | --- | --- | --- | --- |"
    for kind in (*FAULTS, "all"):
        own = [trial for trial in done if trial.kind != ROUNDING and kind in (trial.kind, "all")]
        harmful = [trial for trial in own if changes(trial)]
        caught, in_all = (sum(trial.refused for trial in some) for some in (harmful, own))
        yield f"| {kind} | {len(own)} | {len(harmful)} | {caught} | {in_all - caught} |"
    yield f"\nHarmless roundings refused: {sum(t.refused for t in harmless)} of {len(harmless)}"
    yield from (f"Missed: {trial}" for trial in done if changes(trial) and not trial.refused)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(SHAPES))
    parser.add_argument("--folder", type=Path, default="models", help="where models are kept")
    parser.add_argument("--each", type=int, default=9, help="faults of each kind in each model")
    parser.add_argument("--seed", type=int, default=1)
    arguments, done = parser.parse_args(), []
    for name in arguments.models or SHAPES:
        MODELS[name].prepare(folder := arguments.folder / name)
        with tempfile.TemporaryDirectory() as scratch:
            for trial in trials(name, folder, arguments.each, arguments.seed, Path(scratch)):
                print(trial, file=sys.stderr)
                done.append(trial)
    print(*table(done), sep="\n")


if __name__ == "__main__":
    main()
