"""The contract of a kind of answer. Those in `kinds/` are found by their names."""

import abc
import functools
import importlib
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.formats.options.groups import StepOptions
from trtsmith.formats.processor import Processor
from trtsmith.formats.records import Decoding, Steps
from trtsmith.tasks import kinds
from trtsmith.tasks.comparing import Finding, Rounding, alike
from trtsmith.tasks.data.contents import Item
from trtsmith.tasks.steps.metadata import Metadata
from trtsmith.tasks.steps.placement import Placement, place

if TYPE_CHECKING:
    from trtsmith.graph.terms import Term
    from trtsmith.tasks.results.drawing import Canvas

Answer = dict[str, Any]


@dataclass(frozen=True)
class Sample:
    """One sample's outputs, with all that is known of it and of the model."""

    outputs: Mapping[str, np.ndarray]
    labels: Sequence[str] = ()
    processor: Processor = field(default_factory=Processor)
    is_decoded: bool = False  # Whether the outputs are those of the task's `graph`.
    placement: Placement | None = None  # Of a picture that was fitted on the CPU.
    in_input: Placement | None = None  # Of what the graph was given, in the model's own input.
    item: Item | None = None  # Its text or audio.

    @property
    def logits(self) -> np.ndarray:
        return self.outputs.get("logits", next(iter(self.outputs.values()))).astype(np.float32)

    def label(self, index: int) -> str:
        return self.labels[index] if 0 <= index < len(self.labels) else str(index)

    def names(self, indices: np.ndarray) -> Any:
        """Return their labels, in lists of the array's shape."""
        return np.frompyfunc(self.label, 1, 1)(indices).tolist()


class Task(abc.ABC):
    name: str  # As `--decode` spells it, or else as a processor file does.
    stated_as: str | None = None  # A processor file's word, if that is another.
    metric = ""  # What counts how far its answers agree.
    scores: tuple[str, ...] = ("logits",)  # The outputs of a hub model that the metric reads.
    has_idle_rows = False  # Most rows of those mean nothing, so that their error says little.
    # How its texts are prepared.
    takes_pairs = False  # One text alone is refused.
    may_be_cut = False  # Its library cuts at the model's limit. Any other would lose its answer.
    keeps_the_end = False
    has_windows = False  # A long text is read in overlapping ones, whose answers are `joined`.

    @abc.abstractmethod
    def answer(self, sample: Sample) -> Answer | None:
        """Return what the user reads. With None, the outputs stay as the model gave them."""

    def answers(self, samples: Sample) -> list[Answer] | None:
        """Answer many at once, from outputs with the samples along axis 0, if that is quicker."""
        return None

    def joined(self, windows: Sequence[Answer]) -> Answer:
        raise NotImplementedError

    def agrees(self, ours: Answer, theirs: Answer, slack: float) -> bool:
        """Compare with the answer of a model's own library, which may have only some keys."""
        return alike(ours, theirs, slack)

    def counts_for(self, processor: Processor) -> bool:
        """Tell whether the metric suits this model."""
        return bool(self.metric)


class DecodedTask(Task):
    """One whose answer the engine itself can compute, under `--decode`."""

    arrays: tuple[str, ...] = ()  # The keys of an answer that are too large to become lists.
    in_pixels = False  # Whether an answer has places in the picture.

    @abc.abstractmethod
    def choose(
        self, outputs: Arrays, steps: Steps, options: StepOptions, metadata: Metadata
    ) -> Decoding:
        """Say how to read the model, from one call's outputs. Refuse where that is in doubt."""

    @abc.abstractmethod
    def graph(
        self, own: Sequence["Term"], decoding: Decoding, placement: Placement | None
    ) -> dict[str, "Term"]:
        """Make the engine's outputs from the model's `own`, those that the decoding names."""

    @abc.abstractmethod
    def reference(
        self, own: Sequence[np.ndarray], decoding: Decoding, placement: Placement | None
    ) -> Arrays:
        """Do as `graph` does, and add as `EVIDENCE` the scores that tell a tie from a fault."""

    @abc.abstractmethod
    def compare(
        self, found: Arrays, expected: Arrays, decoding: Decoding, rounding: Rounding
    ) -> Finding:
        """Count what differs in one sample, but for the ties that the evidence shows."""

    @abc.abstractmethod
    def draw(self, canvas: "Canvas", answer: Answer) -> None: ...

    def in_picture(self, sample: Sample) -> Arrays:
        """Return the outputs with their places in the picture's own pixels, and their padding."""
        return dict(sample.outputs)

    def in_json(self, answer: Answer) -> Answer:
        """Spell its `arrays` more briefly than as nested lists."""
        return answer

    def chances(self, evidence: np.ndarray) -> np.ndarray | None:
        """Pick the probabilities in a sample's evidence. Rounding is a share of their spread."""
        return evidence

    def as_stated(self, decoding: Decoding, processor: Processor) -> Decoding:
        """Put what a pretrained model's settings state in place of what its outputs suggest."""
        return decoding

    def by_class(self, labels: tuple[str, ...], decoding: Decoding) -> tuple[str, ...]:
        """Add to the user's labels those that lists leave out."""
        return without_blank_lines(labels, decoding.classes if _are_characters(labels) else 0)

    def notes(self, decoding: Decoding, options: StepOptions, metadata: Metadata) -> Iterator[str]:
        """Yield what the user must know of how the model is read."""
        if not options.activation:
            taken = (
                "probabilities"
                if decoding.activation == "none"
                else f"logits for a {decoding.activation}"
            )
            yield f"The model's scores are taken for {taken}. --activation says otherwise."

    def silence(self, references: Sequence[Arrays]) -> str | None:
        """Describe answers that any broken network would give too, as in "reads no text in"."""
        return None

    def weakness(self, references: Sequence[Arrays]) -> str | None:
        """Say where a check on these answers proves less than the user may think."""
        return None

    def warning(self, sample: Sample) -> str | None:
        """Say where an answer may be incomplete."""
        return None


def without_blank_lines(labels: tuple[str, ...], fewest: int) -> tuple[str, ...]:
    """Drop those at the end, down to so many labels."""
    while len(labels) > fewest and not labels[-1].strip():
        labels = labels[:-1]
    return labels


def _are_characters(labels: Sequence[str]) -> bool:
    """Among those, a space is a label too."""
    return all(len(label) == 1 for label in labels if label.strip())


@functools.cache
def tasks() -> dict[str, Task]:
    files = pkgutil.iter_modules(kinds.__path__)
    found = [importlib.import_module(f"{kinds.__name__}.{file.name}").TASK for file in files]
    return {name: task for task in found for name in (task.name, task.stated_as) if name}


def stated_task(processor: Processor | None) -> Task | None:
    return tasks().get(processor.task or "") if processor else None


def decoded_task(name: str) -> DecodedTask:
    task = tasks()[name]
    assert isinstance(task, DecodedTask)
    return task


def decoded_samples(
    outputs: Mapping[str, np.ndarray],
    steps: Steps,
    placements: Sequence[Placement | None] = (),
    inputs: Mapping[str, Any] | None = None,
) -> Iterator[Sample]:
    """Split a batch of decoded outputs."""
    in_input = placement_in(inputs, steps) if inputs else None
    for row, placement in enumerate(placements or [None] * len(next(iter(outputs.values())))):
        own = {name: array[row] for name, array in outputs.items() if array.ndim}
        yield Sample(own, steps.labels, is_decoded=True, placement=placement, in_input=in_input)


def placement_in(inputs: Mapping[str, Any], steps: Steps) -> Placement | None:
    """Return where the pictures of a call lie in the model's own input."""
    if not steps.picture:
        return None
    shape = inputs[steps.picture.name].shape
    if steps.frames:
        return place(shape[1:3], steps.sides, steps.preprocessing)
    return Placement.whole(shape[1:3] if steps.picture.channels_last else shape[2:])
