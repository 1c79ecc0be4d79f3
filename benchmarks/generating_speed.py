"""Times bundles against transformers: a token at batch 1, and ten minutes of speech.

    python benchmarks/spoken.py speech
    python benchmarks/generating_speed.py prepare kept --speech speech
    python benchmarks/generating_speed.py time kept --speech speech

`prepare` builds the bundles that the folder lacks, and compares their texts with those of
`generate`, while the peers compile. `time` has all warm up, and then measures one at a time.
Each has a process, and a log in the folder. Both sides are given the sound in memory.
"""

import argparse
import collections
import json
import logging
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import trtsmith
from trtsmith.tasks.data import audio

FEW, MANY, FOR_A_WINDOW = 8, 64, 224  # Tokens.
T5, SMOL, WHISPER = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-"
GERMAN = "translate English to German: "
SENTENCES = {
    "build": ["The train leaves at noon.", "Why is the sky blue on a clear day?"],
    "other": [
        "Tell me a long story about a family who lived in a small house beside the river, where "
        "the children walked to school every morning, the father repaired old boats in the "
        "garden, the mother wrote letters for the people of the village, and the grandmother "
        "told everybody about the great storm that had destroyed the bridge many years before "
        "any of them had come to live in that quiet part of the country.",
        "What is the capital of France?",
        "My sister has two dogs and a cat.",
        "How do I boil an egg?",
        "The meeting was moved to Thursday, because the room was not free.",
        "Name three kinds of fruit.",
    ],
}


class Entry(NamedTuple):
    model: str
    batch: int = 0  # Of a bundle. A peer has none.
    peer: str = ""

    @property
    def hears(self) -> bool:
        return "whisper" in self.model


def entries(whisper: str) -> dict[str, Entry]:
    return {
        "t5": Entry(T5, 1),
        "t5-batch-4": Entry(T5, 4),
        "t5-peer": Entry(T5, peer="token"),
        "smol": Entry(SMOL, 1),
        "smol-peer": Entry(SMOL, peer="token"),
        "whisper": Entry(WHISPER + whisper, 1),
        "whisper-peer": Entry(WHISPER + whisper, peer="token"),
        "talk": Entry(WHISPER + whisper, 24),
        "talk-peer-eager": Entry(WHISPER + whisper, peer="eager"),
        "talk-peer-compiled": Entry(WHISPER + whisper, peer="compiled"),
    }


def items(entry: Entry, which: str, given: argparse.Namespace) -> list[Any]:
    if entry.hears:
        return sorted((given.speech / which).iterdir())
    return [GERMAN * (entry.model == T5) + each for each in SENTENCES[which]]


def sound_of(file: Path) -> np.ndarray:
    return audio.decode(file, 16000)


def prepare(entry: Entry, path: Path, given: argparse.Namespace) -> dict[str, Any]:
    import generating
    from huggingface_hub import constants, snapshot_download

    found: dict[str, Any] = {}
    if not path.exists():
        start, data = time.perf_counter(), items(entry, "build", given)
        if not entry.hears:
            (lines := path.with_suffix(".txt")).write_text("\n".join(data))
            data = [lines]
        wanted = ["*.json", "*.txt", "model.safetensors"]
        source = snapshot_download(
            entry.model, allow_patterns=wanted, local_files_only=constants.HF_HUB_OFFLINE
        )
        how = {"data": data, "batch": entry.batch}
        how["max_tokens"] = FOR_A_WINDOW if entry.hears else MANY
        if given.device == "cuda":
            result: Any = trtsmith.build(source, path, **how, jobs=given.jobs, layer_seconds=0)
        else:
            result = trtsmith.export(source, path, **how, precision="fp32")
        found["build_seconds"] = time.perf_counter() - start
        found["error"] = result.verification.error
        found["notes"] = [*result.notes, *(n for p in result.parts.values() for n in p.notes)]
    return found | {"same": generating.compare(entry.model, path, items(entry, "other", given))}


def least_seconds(call: Callable[[], Any], times: int) -> float:
    found = []
    for _ in range(times):
        start = time.perf_counter()
        call()
        found.append(time.perf_counter() - start)
    return min(found)


def ours(entry: Entry, path: Path, given: argparse.Namespace) -> Callable[[], dict[str, Any]]:
    """A token's time is what a longer answer takes more, through `predict`."""
    bundle: Any = trtsmith.load(path)
    item, how, talk = items(entry, "other", given)[0], {}, None
    if entry.hears:
        item, how = (sound_of(item), 16000), {"language": "en"}
        talk = sound_of(given.speech / "talk.wav"), 16000
    (answer,) = bundle.predict([item], max_tokens=MANY, **how)
    assert answer.get("reached_max_tokens"), f"The answer is too short to be timed: {answer}"

    def transcribed(times: int, **more: Any) -> dict[str, Any]:
        found: list[Any] = []
        seconds = least_seconds(lambda: found.extend(bundle.predict([talk], **how, **more)), times)
        return {"seconds": seconds, "text": found[-1]["text"]}

    def measure() -> dict[str, Any]:
        few, many = (
            least_seconds(lambda most=most: bundle.predict([item], max_tokens=most, **how), 6)
            for most in (FEW, MANY)
        )
        found = {"token_ms": 1e3 * (many - few) / (MANY - FEW), "call_ms": 1e3 * many}
        found |= {"text": answer["text"], "precision": bundle.precision}
        if talk and entry.batch == 1:
            found["in turn"] = transcribed(1)
        elif talk:
            found["chunked"] = transcribed(3, chunked=True)
            found["chunked, with timestamps"] = transcribed(1, chunked=True, timestamps=True)
        return found | (on_the_gpu(bundle) if bundle.is_engine else {})

    return measure


def on_the_gpu(bundle: Any) -> dict[str, Any]:
    """Time each part alone, and log where the step's time goes."""
    found = {}
    for name, part in bundle.parts.items():
        inputs = {spec.name: np.ones(spec.shape, spec.dtype) for spec in part.inputs}
        found[f"{name}_ms"] = 1e3 * min(part._device_seconds(inputs, 10))
    kinds = collections.defaultdict(list)
    for _, layer, seconds in part._layer_seconds(inputs, 1):
        kinds[re.sub(r"_myl\d+_\d+|_0x\w+|\d+", "", layer)[-90:]].append(1e6 * seconds)
    for kind, times in sorted(kinds.items(), key=lambda item: -sum(item[1])):
        print(f"{sum(times):8.1f} us in {len(times):3} of {kind}")
    return found | {"caches_in_place": len(part._plan.aliases)}


def peer(entry: Entry, given: argparse.Namespace) -> Callable[[], dict[str, Any]]:
    import generating_peers

    if entry.peer == "token":
        item = items(entry, "other", given)[0]
        item = sound_of(item) if entry.hears else item
        return generating_peers.token(entry.model, item, MANY, given.device)
    sound, compiled = sound_of(given.speech / "talk.wav"), entry.peer == "compiled"
    return generating_peers.talk(entry.model, sound, FOR_A_WINDOW, given.device, compiled)


def work(name: str, given: argparse.Namespace) -> None:
    """Be one entry's process. It says when it is warm, and is told when to measure."""
    answers = os.fdopen(os.dup(1), "w", 1)
    os.dup2(2, 1)
    logging.basicConfig(format="%(relativeCreated)7.0f ms  %(message)s")
    logging.getLogger("trtsmith").setLevel(logging.INFO)
    entry, path = entries(given.whisper)[name], given.folder / f"{name}.bundle"
    if given.phase == "prepare" and not entry.peer:
        print(json.dumps(prepare(entry, path, given)), file=answers)
        return
    measure = peer(entry, given) if entry.peer else ours(entry, path, given)
    print("{}", file=answers)
    if given.phase == "time" and sys.stdin.readline():
        print(json.dumps(measure()), file=answers)


def word_errors(text: str, spoken: str) -> float:
    """Return the edits that make the spoken words of the text's, for each of those."""
    found, wanted = (np.array(re.findall(r"\w+", each.lower())) for each in (text, spoken))
    row = steps = np.arange(len(wanted) + 1)
    for word in found:
        row = np.r_[row[0] + 1, np.minimum(row[1:] + 1, row[:-1] + (wanted != word))]
        row = np.minimum.accumulate(row - steps) + steps
    return row[-1] / len(wanted)


def report(found: dict[str, Any], spoken: str) -> None:
    for name, own in found.items():
        if "token_ms" in own and (other := found.get(f"{name.split('-')[0]}-peer", own)) is not own:
            print(
                f"{name}: a token {own['token_ms']:.3f} ms against {other['token_ms']:.3f}, "
                f"{other['token_ms'] / own['token_ms']:.1f}x (target 4x); a call of {MANY} tokens "
                f"{own['call_ms']:.1f} ms against {other['call_ms']:.1f}"
            )
    peers = {name: own for name, own in found.items() if "seconds" in own}
    talks = {
        f"{name}, {way}": each
        for name, own in found.items()
        for way, each in own.items()
        if isinstance(each, dict)
    }
    best = min((each["seconds"] for each in peers.values()), default=float("nan"))
    for name, own in (peers | talks).items():
        print(
            f"{name}: {own['seconds']:.3f} s, {best / own['seconds']:.1f}x the best peer "
            f"(target 5x), with {word_errors(own['text'], spoken):.1%} of the words wrong"
        )


def lead(given: argparse.Namespace) -> int:
    names, folder, start = given.only or list(entries("")), given.folder, time.perf_counter()
    folder.mkdir(parents=True, exist_ok=True)
    kept = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRTSMITH_CACHE": "cache"}
    environment = os.environ | {key: str(folder.absolute() / each) for key, each in kept.items()}
    if given.phase == "prepare":  # They share the cores.
        for key in ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
            environment.setdefault(key, "2")
    logs, running, found = {n: folder / f"{n}.{given.phase}.log" for n in names}, {}, {}
    for name in names:
        command, pipe = [sys.executable, "-u", *sys.argv, "--work", name], subprocess.PIPE
        with logs[name].open("w") as log:
            running[name] = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=log, env=environment, text=True
            )

    def hear(name: str) -> None:
        if not (line := running[name].stdout.readline()):
            del running[name]
            print(f"{name} FAILED:\n{logs[name].read_text()[-1500:]}", flush=True)
            return
        found[name] = json.loads(line)
        (folder / f"{given.phase}.json").write_text(json.dumps(found, indent=1))
        shown = {k: v for k, v in found[name].items() if k != "text" and not isinstance(v, dict)}
        print(f"{time.perf_counter() - start:4.0f} s  {name}: {shown or 'warm'}", flush=True)

    for name in sorted(names, key=lambda each: each.startswith("smol")):  # The slowest is last.
        hear(name)
    for name in list(running) if given.phase == "time" else ():
        print(file=running[name].stdin, flush=True)
        hear(name)
    for process in running.values():
        process.communicate()
    if given.phase == "time":
        report({name: found[name] for name in running}, (given.speech / "talk.txt").read_text())
    return len(running) < len(names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("phase", choices=("prepare", "time"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--speech", type=Path, required=True, help="What spoken.py wrote.")
    parser.add_argument("--only", nargs="+", choices=list(entries("")))
    parser.add_argument("--whisper", default="tiny", help="Its size.")
    parser.add_argument("--jobs", type=int, default=4, help="For each build.")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses.")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    given = parser.parse_args()
    sys.exit(work(given.work, given) if given.work else lead(given))


if __name__ == "__main__":
    main()
