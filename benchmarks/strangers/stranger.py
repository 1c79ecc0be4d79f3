"""What describes a model, and the folder that holds its weights, samples and original answers."""

import importlib.metadata
import itertools
import re
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
Run = Callable[[Arrays], Arrays]
Answers = list[np.ndarray]  # One for each batch.
Samples = tuple[list[Arrays], list[Arrays]]  # Batches for the build, and others for the check.

ONNX_FILE = "model.onnx"
_SENTENCES = Path(__file__).parents[2] / "examples" / "sentences.txt"


@dataclass(frozen=True, kw_only=True)
class Stranger:
    """A trained model and its task. Each `Path` that a function takes is the model's own folder."""

    fetch: Callable[[Path], object]  # Puts the model there. Only this may use the network.
    source: Callable[[Path], Any] = lambda folder: folder / ONNX_FILE  # Or a PyTorch module.
    shapes: dict[str, str]  # Of every input.
    samples: Callable[[Path], Samples]  # In the form in which they are stored.
    feed: Callable[[Arrays], Arrays] = dict  # Turns a stored batch into the model's inputs.
    answer: Callable[[Run, Arrays, Path], np.ndarray]  # Does the task on one batch.
    agreement: Callable[[Answers, Answers], float]  # The original's first. Higher is closer.
    wording: str  # A format for the agreement.
    precisions: tuple[str, ...] = ("fp16",)  # It has a row for each.
    listed: bool = True  # If not, it is built only when named.
    batched: bool = True  # Whether axis 0 of every input holds samples.
    states_its_task: bool = False  # Its folder is a source too, as its hub name would be.

    def prepare(self, folder: Path) -> None:
        """Make the folder, unless it exists. It appears only when it is complete."""
        if folder.exists():
            return
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
            (draft := Path(temporary, folder.name)).mkdir()
            self.fetch(draft)
            for part, batches in zip(("data", "others"), self.samples(draft), strict=True):
                (draft / part).mkdir()
                for index, batch in enumerate(batches):
                    np.savez_compressed(draft / part / f"{index:03}.npz", **batch)
            answers = self.answers(original(self.source(draft)), draft)
            np.savez_compressed(draft / "answers.npz", *answers)
            draft.rename(folder)

    def batches(self, folder: Path, part: str) -> list[Arrays]:
        """Return the inputs of one part: "data" for the build, or "others" for the check."""
        return [self.feed(dict(np.load(file))) for file in sorted((folder / part).glob("*.npz"))]

    def answers(self, run: Run, folder: Path) -> Answers:
        return [self.answer(run, batch, folder) for batch in self.batches(folder, "others")]

    def score(self, run: Run, folder: Path) -> float:
        """Measure how well `run` agrees with the original, on samples that no build has seen."""
        expected = list(np.load(folder / "answers.npz").values())
        return self.agreement(expected, self.answers(run, folder))


def original(source: Any) -> Run:
    """Run an ONNX file on plain ONNX Runtime, or a module on PyTorch, on the CPU."""
    if isinstance(source, Path):
        import onnxruntime

        session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))

    import torch

    @torch.no_grad()
    def run(inputs: Arrays) -> Arrays:
        outputs = source(**{name: torch.from_numpy(array) for name, array in inputs.items()})
        named = {"output": outputs} if torch.is_tensor(outputs) else outputs
        return {name: tensor.numpy() for name, tensor in named.items()}

    return run


def from_hub(repository: str, revision: str) -> Callable[[Path], None]:
    """Return a `fetch` that copies a Hugging Face model's settings and safetensors."""

    def fetch(folder: Path) -> None:
        from huggingface_hub import snapshot_download

        wanted = ["*.json", "*.safetensors", "merges.txt", "vocab.txt"]
        cached = snapshot_download(
            repository, revision=revision, allow_patterns=wanted, ignore_patterns=["*/*"]
        )
        shutil.copytree(cached, folder, dirs_exist_ok=True)

    return fetch


def in_wheel(distribution: str, file: str) -> Path:
    return Path(importlib.metadata.distribution(distribution).locate_file(file))


def from_wheel(distribution: str, file: str) -> Callable[[Path], object]:
    """Return a `fetch` that copies an ONNX file out of an installed package."""
    return lambda folder: shutil.copyfile(in_wheel(distribution, file), folder / ONNX_FILE)


def sentences() -> list[str]:
    return _SENTENCES.read_text().splitlines()


def prose(count: int, longest: int) -> list[str]:
    """Return seeded sentences of Python's own reference, of up to so many letters."""
    text = " ".join(" ".join(topics.values()).split())
    found = re.findall(rf"(?<=\. )[A-Z][a-z ,]{{20,{longest}}}\.", text)
    return np.random.default_rng(0).permutation(sorted(set(found)))[:count].tolist()


def halved(batches: list[Arrays]) -> Samples:
    """The first half is for the build, and the second for the check."""
    return batches[: len(batches) // 2], batches[len(batches) // 2 :]


def halves(arrays: Arrays, batch: int) -> Samples:
    """Cut samples into batches, and halve those."""
    count = len(next(iter(arrays.values())))
    batches = [
        {name: array[start : start + batch] for name, array in arrays.items()}
        for start in range(0, count, batch)
    ]
    return halved(batches)


def only(outputs: Arrays) -> np.ndarray:
    (output,) = outputs.values()
    return output


def transcript(scores: np.ndarray) -> np.ndarray:
    """Read one sample's CTC scores: repeats collapse, and the blank, class 0, is dropped."""
    steps = scores.argmax(-1).ravel().tolist()
    return np.array([str([letter for letter, _ in itertools.groupby(steps) if letter])])


def share_equal(expected: Answers, found: Answers) -> float:
    return float(np.mean(np.concatenate(expected) == np.concatenate(found)))
