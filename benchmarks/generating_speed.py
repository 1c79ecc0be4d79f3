"""Times bundles against transformers: a token at batch 1, and ten minutes of speech.

    python benchmarks/spoken.py speech
    python benchmarks/generating_speed.py kept --speech speech

Each entry has a process, and a log in the folder. They get ready side by side: the peers compile,
and bundles that the folder lacks are built and compared with `generate`. Then one at a time is
measured. Both sides are given the sound in memory.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import faulthandler
import json
import logging
import multiprocessing
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import trtsmith
from trtsmith.tasks.data import audio

log = logging.getLogger("trtsmith.benchmark")

Stages = Iterator[dict[str, Any]]  # The first ends when all is warm. Each later one is measured.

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
    precision: str = "fp16"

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
        "whisper-fp32": Entry(WHISPER + whisper, 1, precision="fp32"),
        "whisper-peer": Entry(WHISPER + whisper, peer="token"),
        "talk": Entry(WHISPER + whisper, 24),
        "talk-fp32": Entry(WHISPER + whisper, 24, precision="fp32"),
        "talk-peer-eager": Entry(WHISPER + whisper, peer="eager"),
        "talk-peer-compiled": Entry(WHISPER + whisper, peer="compiled"),
    }


def items(entry: Entry, which: str, given: argparse.Namespace) -> list[Any]:
    if entry.hears:
        return sorted((given.speech / which).iterdir())
    return [GERMAN * (entry.model == T5) + each for each in SENTENCES[which]]


def sound_of(file: Path) -> np.ndarray:
    return audio.decode(file, 16000)


def generated(entry: Entry, other: list[Any]) -> list[Any]:
    import generating

    reads, most = ("audio", FOR_A_WINDOW) if entry.hears else ("text", MANY)
    return generating.generated(entry.model, reads, other, most)


def built(entry: Entry, path: Path, given: argparse.Namespace) -> dict[str, Any]:
    from huggingface_hub import constants, snapshot_download

    start, data = time.perf_counter(), items(entry, "build", given)
    if not entry.hears:
        (lines := path.with_suffix(".txt")).write_text("\n".join(data))
        data = [lines]
    wanted = ["*.json", "*.txt", "model.safetensors"]
    source = snapshot_download(
        entry.model, allow_patterns=wanted, local_files_only=constants.HF_HUB_OFFLINE
    )
    how = {"data": data, "batch": entry.batch, "max_tokens": FOR_A_WINDOW if entry.hears else MANY}
    if given.device == "cuda":
        how |= {"precision": entry.precision, "jobs": given.jobs, "layer_seconds": 0}
        result: Any = trtsmith.build(source, path, **how)
    else:
        result = trtsmith.export(source, path, **how, precision="fp32")
    notes = [*result.notes, *(note for part in result.parts.values() for note in part.notes)]
    found = {"build_seconds": time.perf_counter() - start, "error": result.verification.error}
    log.info("Built: %s %s", found, notes)
    return found | {"notes": notes}


def prepared(entry: Entry, path: Path, given: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    """Return the loaded bundle. `generate` runs in another process meanwhile."""
    other, fresh = items(entry, "other", given), multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, fresh) as pool:
        theirs = pool.submit(generated, entry, other)
        found = {} if path.exists() else built(entry, path, given)
        log.info("Loading the bundle")
        bundle = trtsmith.load(path)
        log.info("Comparing with generate")
        import generating

        return bundle, found | {"same": generating.compare(bundle, other, theirs.result())}


def least_seconds(call: Callable[[], Any], times: int) -> float:
    found = []
    for _ in range(times):
        start = time.perf_counter()
        call()
        found.append(time.perf_counter() - start)
    return min(found)


def ours(entry: Entry, path: Path, given: argparse.Namespace) -> Stages:
    """A token's time is what a longer answer takes more, through `predict`."""
    bundle, found = prepared(entry, path, given)
    item, how, talk = items(entry, "other", given)[0], {}, None
    if entry.hears:
        item, how = (sound_of(item), 16000), {"language": "en"}
        talk = sound_of(given.speech / "talk.wav"), 16000
    (answer,) = bundle.predict([item], max_tokens=MANY, **how)
    yield found

    def transcribed(times: int, **more: Any) -> dict[str, Any]:
        found: list[Any] = []
        seconds = least_seconds(lambda: found.extend(bundle.predict([talk], **how, **more)), times)
        return {"seconds": seconds, "text": found[-1]["text"]}

    few, many = (
        least_seconds(lambda most=most: bundle.predict([item], max_tokens=most, **how), 8)
        for most in (FEW, MANY)
    )
    found = {"text": answer["text"], "precision": bundle.precision}
    if answer.get("reached_max_tokens"):
        found |= {"token_ms": 1e3 * (many - few) / (MANY - FEW), "call_ms": 1e3 * many}
    else:
        found["untimed"] = "The answer is too short for a token to be timed."
    if talk and entry.batch == 1:
        found["in turn"] = transcribed(1)
    elif talk:
        found["chunked"] = transcribed(5, chunked=True)
        found["chunked, with timestamps"] = transcribed(1, chunked=True, timestamps=True)
    yield found
    yield on_the_gpu(bundle) if bundle.is_engine else {}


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


def peer(entry: Entry, given: argparse.Namespace) -> Stages:
    import generating_peers

    log.info("Warming up")
    if entry.peer == "token":
        item = items(entry, "other", given)[0]
        item = sound_of(item) if entry.hears else item
        measure = generating_peers.token(entry.model, item, MANY, given.device)
    else:
        sound, compiled = sound_of(given.speech / "talk.wav"), entry.peer == "compiled"
        measure = generating_peers.talk(entry.model, sound, FOR_A_WINDOW, given.device, compiled)
    yield {}
    yield measure()
    yield {}


def work(name: str, given: argparse.Namespace) -> None:
    """Be one entry's process. It reports each stage, and is told when to begin the next."""
    answers = os.fdopen(os.dup(1), "w", 1)
    os.dup2(2, 1)
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # One that is late logs where it was.
    logging.basicConfig(format="%(relativeCreated)7.0f ms  %(threadName)s  %(message)s")
    logging.getLogger("trtsmith").setLevel(logging.INFO)
    entry, path = entries(given.whisper)[name], given.folder / f"{name}.bundle"
    for found in peer(entry, given) if entry.peer else ours(entry, path, given):
        log.info("%s", line := json.dumps(found))
        print(line, file=answers)
        if not sys.stdin.readline():
            break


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
        other = found.get(f"{name.split('-')[0]}-peer", {})
        if "token_ms" in own and "token_ms" in other and other is not own:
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


class Processes:
    def __init__(self, names: list[str], folder: Path) -> None:
        self.folder, self.start, self.found = folder, time.monotonic(), {n: {} for n in names}
        self.running, self._lines = dict[str, Any](), queue.SimpleQueue[tuple[str, str]]()
        kept = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRTSMITH_CACHE": "cache"}
        environment = {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "2", **os.environ}
        environment |= {key: str(folder.absolute() / each) for key, each in kept.items()}
        for name in names:
            command, pipe = [sys.executable, "-u", *sys.argv, "--work", name], subprocess.PIPE
            with (folder / f"{name}.log").open("w") as file:
                self.running[name] = subprocess.Popen(
                    command,
                    stdin=pipe,
                    stdout=pipe,
                    stderr=file,
                    env=environment,
                    text=True,
                    start_new_session=True,
                )
            threading.Thread(target=self._listen, args=(name,), daemon=True).start()

    def _listen(self, name: str) -> None:
        for line in self.running[name].stdout:
            self._lines.put((name, line))
        self._lines.put((name, ""))

    def say(self, name: str, words: Any) -> None:
        print(f"{time.monotonic() - self.start:4.0f} s  {name}: {words}", flush=True)

    def hear(self, names: list[str], seconds: float) -> None:
        """Show what each reports, as it comes. Those that take longer are ended."""
        awaited, deadline = set(names), time.monotonic() + seconds
        while awaited := awaited & self.running.keys():
            try:
                name, line = self._lines.get(timeout=max(deadline - time.monotonic(), 0))
            except queue.Empty:
                break
            awaited.discard(name)
            if line:
                self.found[name] |= (own := json.loads(line))
                (self.folder / "found.json").write_text(json.dumps(self.found, indent=1))
                shown = {k: v["seconds"] if isinstance(v, dict) else v for k, v in own.items()}
                self.say(name, {k: v for k, v in shown.items() if k != "text"} or "done")
            elif name in self.running:
                self._give_up(name, "FAILED")
        for name in awaited:
            self._give_up(name, "TOO LATE")

    def _give_up(self, name: str, why: str) -> None:
        self.say(name, f"{why}\n{(self.folder / f'{name}.log').read_text()[-700:]}")
        self.end(name)

    def end(self, name: str) -> None:
        process = self.running.pop(name)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)  # The group that it leads.
        process.wait()

    def in_turn(self, seconds: float) -> None:
        for name in list(self.running):
            with contextlib.suppress(KeyError, BrokenPipeError):  # `hear` tells of its end.
                print(file=self.running[name].stdin, flush=True)
            self.hear([name], seconds)


def lead(given: argparse.Namespace) -> int:
    names = given.only or list(entries(""))
    given.folder.mkdir(parents=True, exist_ok=True)
    processes = Processes(names, given.folder)
    try:
        processes.hear(names, given.patience)
        processes.in_turn(given.stage_seconds)
        report(processes.found, (given.speech / "talk.txt").read_text())
        processes.in_turn(given.stage_seconds)
        for process in processes.running.values():
            process.stdin.close()
        for process in processes.running.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(3)
        return len(processes.running) < len(names)
    finally:
        for name in list(processes.running):
            processes.end(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--speech", type=Path, required=True, help="What spoken.py wrote.")
    parser.add_argument("--only", nargs="+", choices=list(entries("")))
    parser.add_argument("--whisper", default="tiny", help="Its size.")
    parser.add_argument("--jobs", type=int, help="For each build.")
    parser.add_argument("--patience", type=float, default=3600, help="Seconds for getting ready.")
    parser.add_argument("--stage-seconds", type=float, default=600, help="For each measurement.")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses.")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if not given.work:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So it ends the others too.
    sys.exit(work(given.work, given) if given.work else lead(given))


if __name__ == "__main__":
    main()
