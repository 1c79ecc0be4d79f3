"""Plant seeded faults in trained models, and count those that `trtsmith.verify` catches.

Each fault goes into the model's FP16 graph, and is verified at the default options. Whether it
changes the task's result is measured apart, on other samples: its agreement must be under 99%, and
under that of every harmless rounding. The models are prepared as for `verdicts.py`.

Beside it stands a plain limit on the relative L2 error of each batch of the data, and with `--also`
the verdict of another checkout of trtsmith. "At one size" leaves out the rule that compares batch
sizes, which gives an engine more room than these graphs.
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
import verdicts
from planting import FAULTS, LEAST_OPSET, Planted, Site, Size, round_otherwise
from strangers import MODELS
from strangers.stranger import ONNX_FILE, Arrays, Run, Stranger, original

import trtsmith
from trtsmith.formats.options.precisions import TOLERANCES
from trtsmith.graph.tidy import raise_opset
from trtsmith.runtime.cuda import find_gpu

_PICTURES, _TOKENS = {"pixel_values": "1:2:4,3,224,224"}, "1:2:4,4:32:64"
_TIMM = {"x": "1:2:4,3,224,224"}
_SHORT_TEXTS = dict.fromkeys(("input_ids", "attention_mask"), "1:2:4,4:16:32")
DEVELOPED_ON = {  # Batches are small, to keep the run short.
    "ocr-direction": {"x": "1:2:4,3,48,192"},
    "ocr-recogniser": {"x": "1:2:4,3,48,160:320:640"},
    "ocr-detector": {"x": "1:1:2,3,96:384:640,96:384:640"},
    "dinov2": _PICTURES,
    "resnet18": _PICTURES,
    "reranker": dict.fromkeys(("input_ids", "token_type_ids", "attention_mask"), _TOKENS),
    "distilgpt2": dict.fromkeys(("input_ids", "attention_mask"), _TOKENS),
    "whisper-encoder": {"input_features": "1:1:2,80,3000"},
    "magika": {"bytes": "1:2:4,2048"},
    "efficientnet": {"pixel_values": "1:2:4,3,160,160"},
    "t5-encoder": _SHORT_TEXTS,
    "albert": dict.fromkeys(("input_ids", "attention_mask"), "1:2:3,4:12:25"),
    "swin": {"pixel_values": "1:1:2,3,224,224"},
    "convnext": _TIMM,
    "regnet": _TIMM,
    "pythia": _SHORT_TEXTS,
    "mpnet": _SHORT_TEXTS,
    "wav2vec2-prose": {"input_values": "1:1:2,8000:48000:80000"},
    "densenet": _TIMM,
    "inception": _TIMM,
    "mobilenet": _TIMM,
    "smollm2": _SHORT_TEXTS,
    "modernbert": _SHORT_TEXTS,
    "edgenext": {"x": "1:2:4,3,256,256"},
    "basic-pitch": {"serving_default_input_2:0": "1:2:4,43844,1"},
    "silero-vad": MODELS["silero-vad"].shapes,
    "swift-f0": MODELS["swift-f0"].shapes,
}
OTHERS = {
    "retsim": {"input_1": "1:2:4,512,24"},
    "crnn": MODELS["crnn"].shapes,
    "rivagan": {"frame": "1:2:4,3,1,48,48"},
    "speech-embedding": {"input_1": "1:2:4,76,32,1"},
}
SHAPES = DEVELOPED_ON | OTHERS
_PLAIN_LIMIT = 0.01
_ACROSS_SIZES = "off the same sample in a batch of"
_VERIFY = """
import json, pickle, sys, trtsmith
source, paths, options = pickle.load(sys.stdin.buffer)
found = trtsmith.verify(source, *paths, locate=False, **options).candidates
outputs = ([o for case in each.verification.cases for o in case.outputs] for each in found)
print(json.dumps([[str(o.fault) for o in each if not o.passed] for each in outputs]))
"""
ROUNDING = "rounding"
_UNCHANGED = 0.99


@dataclass(frozen=True)
class Trial:
    model: str
    kind: str
    words: str
    agreement: float
    refused: dict[str, bool]  # By judge.


def _in_batches(run: Run, size: int, always_full: bool) -> Run:
    """Split each call. A full batch is filled from the front, with repeats of its samples.

    A size of 0 is for a model without a batch.
    """

    def split(inputs: Arrays) -> Arrays:
        count, pieces = len(next(iter(inputs.values()))), []
        for rows in np.split(np.arange(count), range(size, count, size)):
            filled = np.resize(rows[::-1], size)[::-1] if always_full else rows
            outputs = run({name: array[filled] for name, array in inputs.items()})
            pieces.append({name: array[-len(rows) :] for name, array in outputs.items()})
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}

    return split if size else run


def _sizes(model: Stranger, folder: Path, largest_batch: int) -> list[Size]:
    """List every batch size, and each length of a free axis that both sets of samples have."""

    def lengths(part: str) -> set[Size]:
        shapes = (next(iter(batch.values())).shape for batch in model.batches(folder, part))
        return {
            size for shape in shapes for size in enumerate(shape) if size[0] or not model.batched
        }

    axes = next(iter(model.shapes.values())).split(",")
    shared = sorted(size for size in lengths("data") & lengths("others") if ":" in axes[size[0]])
    return [(0, batch + 1) for batch in range(largest_batch)] + shared


def _plainly_refused(run: Run, batches: list[Arrays], expected: list[Arrays]) -> bool:
    return any(
        not np.linalg.norm(found[name] - wanted[name])
        <= _PLAIN_LIMIT * np.linalg.norm(wanted[name])
        for found, wanted in zip(map(run, batches), expected, strict=True)
        for name in wanted
    )


def _misses(checkout: Path, *job: object) -> list[list[str]]:
    """Verify in a process that imports the trtsmith of that checkout. Return each one's misses."""
    paths = [str(checkout / "src"), *sys.path]
    printed = subprocess.check_output(
        [sys.executable, "-c", _VERIFY],
        input=pickle.dumps(job),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
    )
    return json.loads(printed)


def _as_onnx(name: str, folder: Path) -> Path:
    """Return the model's ONNX file. A module is exported once, in FP32, into its folder."""
    if not (path := folder / ONNX_FILE).exists():
        model = MODELS[name]
        data = model.batches(folder, "data")
        source = folder if model.states_its_task else model.source(folder)
        trtsmith.export(source, path, shapes=model.shapes, data=data)
    return path


def trials(
    name: str, folder: Path, each: int, seed: int, scratch: Path, checkouts: dict[str, Path]
) -> Iterator[Trial]:
    model, shapes, data = MODELS[name], SHAPES[name], MODELS[name].batches(folder, "data")
    options = {"shapes": shapes, "data": data, "max_samples": 64}
    source = _as_onnx(name, folder)
    trtsmith.export(source, sound := scratch / "sound.onnx", precision="fp16", **options)
    if (exported := ir.load(sound)).opset_imports[""] < LEAST_OPSET:
        raise_opset(exported, LEAST_OPSET, "Planting")
        ir.save(exported, sound)
    largest = int(next(iter(shapes.values())).split(",")[0].split(":")[-1]) * model.batched
    sizes, expected = _sizes(model, folder, largest), list(map(original(source), data))
    for kind in (ROUNDING, *FAULTS):
        planted: dict[Path, Planted] = {}
        for index in range(each):
            graph = ir.load(sound)
            chance = np.random.default_rng([seed, index, *f"{name} {kind}".encode()])
            if kind != ROUNDING:
                fault = FAULTS[kind](Site(graph, chance, sizes))
            else:  # The graph's own rounding is one of them, or an idle fault could look harmful.
                fault = round_otherwise(graph, chance) if index else Planted("as it was exported")
            ir.save(graph, path := scratch / f"{index}.onnx")
            planted[path] = fault
        misses = {n: _misses(at, source, [*planted], options) for n, at in checkouts.items()}
        for index, (path, fault) in enumerate(planted.items()):
            refused = {judge: bool(found[index]) for judge, found in misses.items()}
            refused["trtsmith, at one size"] = any(
                _ACROSS_SIZES not in miss for miss in misses["trtsmith"][index]
            )
            with trtsmith.load(path, device="cpu") as run, np.errstate(all="ignore"):
                refused["plain L2"] = _plainly_refused(
                    _in_batches(run, largest, False), data, expected
                )
                batches = _in_batches(run, largest and (fault.batch or largest), bool(fault.batch))
                agreement = model.score(batches, folder)
            yield Trial(name, kind, fault.words, agreement, refused)


def real_engine(job: verdicts.Job) -> str:
    """Build in FP16 with nothing mended, and verify that engine at the defaults.

    Without a GPU, the graph that TensorRT was given stands in for it.
    """
    model, data = MODELS[job.name], MODELS[job.name].batches(job.folder, "data")
    source, options = _as_onnx(job.name, job.folder), {"shapes": model.shapes, "data": data}
    engine, graph = job.scratch / "model.engine", job.scratch / "given.onnx"
    # A function takes the place of a stated task, and no manifest passes it on.
    any_answer = {output.name: lambda *_: 1.0 for output in ir.load(source).graph.outputs}
    anything = {"tolerance": 1, "metrics": any_answer}
    built = trtsmith.build(source, engine, layer_seconds=0, save_onnx=graph, **anything, **options)
    manifest = json.loads((file := engine.with_suffix(".engine.json")).read_text())
    manifest["tolerances"], manifest["verification"]["tolerance"] = {}, TOLERANCES["fp16"]
    file.write_text(json.dumps(manifest))  # It would pass the build's tolerance on.
    options |= {"max_samples": 64, "locate": False}
    (found,) = trtsmith.verify(source, engine if find_gpu() else graph, **options).candidates
    words = found.verification.in_words()
    words += "" if found.verification.passed else f". {found.verification.first_miss()}"
    return f"{words} | {built.mix.narrow_share:.1%} in FP16 | {verdicts.agreement(job)}"


def timed_build(job: verdicts.Job) -> str:
    built = verdicts.build(job)
    share = f"{built.narrow_share:.1%} in FP16" if built.passed else ""
    return f"{built.verdict} | {share} | {built.seconds:.0f} s"


def on_the_gpu(names: list[str], timed: list[str], folder: Path, at_once: int) -> None:
    """Print a row for each plain engine, and for each timed build, as soon as it is known."""
    steps = [(timed_build, name, "at the defaults", None) for name in timed]
    steps += [(timed_build, name, "with a tolerance of 1, so no miss", 1.0) for name in timed]
    steps += [(real_engine, name, "plain FP16", None) for name in names]

    def run(step: Callable[[verdicts.Job], str], name: str, how: str, limit: float | None) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            job = verdicts.Job(name, "fp16", folder / name, Path(scratch), tolerance=limit)
            print(f"| {name}, {how} | {verdicts.apart(step, job)} |", flush=True)

    with ThreadPoolExecutor(at_once) as threads:
        list(threads.map(run, *zip(*steps, strict=True)))


def table(done: list[Trial]) -> Iterator[str]:
    harmless, judges = [trial for trial in done if trial.kind == ROUNDING], list(done[0].refused)

    def changes(trial: Trial) -> bool:
        rounded = (each.agreement for each in harmless if each.model == trial.model)
        return trial.agreement < min(_UNCHANGED, *rounded)

    def row(title: str, some: list[Trial]) -> str:
        refused = (sum(trial.refused[judge] for trial in some) for judge in judges)
        return f"| {title} | {len(some)} | {' | '.join(map(str, refused))} |"

    faults = [trial for trial in done if trial.kind != ROUNDING]
    harmful = list(filter(changes, faults))
    yield f"| planted | count | {' | '.join(f'refused by {judge}' for judge in judges)} |"
    yield "|---|" + "--:|" * (1 + len(judges))
    for name in dict.fromkeys(trial.model for trial in done):
        yield row(f"harmful, in {name}", [trial for trial in harmful if trial.model == name])
    yield row("harmful, in all", harmful)
    yield row("other faults", [trial for trial in faults if not changes(trial)])
    yield row("harmless roundings", harmless)
    yield from (f"Missed: {trial}" for trial in harmful if not trial.refused["trtsmith"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL[:EACH]", help=", ".join(SHAPES))
    parser.add_argument("--folder", type=Path, default="models", help="where models are kept")
    parser.add_argument("--each", type=int, default=9, help="faults of each kind in each model")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--also", type=Path, help="another checkout, whose verdict is counted too")
    parser.add_argument("--engines", action="store_true", help="verify real engines, on a GPU")
    parser.add_argument(
        "--timed", nargs="+", default=[], metavar="MODEL", help="with --engines: time these builds"
    )
    parser.add_argument("--jobs", type=int, default=1, help="with --engines: builds at once")
    arguments, done = parser.parse_args(), []
    asked = (
        text.partition(":") for text in arguments.models or ([] if arguments.timed else OTHERS)
    )
    counts = {name: int(each or arguments.each) for name, _, each in asked}
    for name in (*counts, *arguments.timed):
        MODELS[name].prepare(arguments.folder / name)
    if arguments.engines:
        on_the_gpu([*counts], arguments.timed, arguments.folder, arguments.jobs)
        return
    checkouts = {"trtsmith": Path(__file__).parents[1]}
    checkouts |= {"the other checkout": arguments.also} if arguments.also else {}
    for name, each in counts.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = arguments.folder / name
            for trial in trials(name, folder, each, arguments.seed, Path(scratch), checkouts):
                print(trial, file=sys.stderr, flush=True)
                done.append(trial)
    print(*table(done), sep="\n")


if __name__ == "__main__":
    main()
