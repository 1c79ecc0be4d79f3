"""Greedy CTC reading. Decoded, it is the characters' `labels` and `scores`, and their `count`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.formats import processor as stated
from trtsmith.formats.options.groups import StepOptions
from trtsmith.formats.processor import Processor
from trtsmith.formats.records import Decoding, Steps
from trtsmith.tasks.choosing import only_output
from trtsmith.tasks.comparing import Finding, Rounding, edits
from trtsmith.tasks.contract import Answer, DecodedTask, Sample, without_blank_lines
from trtsmith.tasks.scores import (
    EVIDENCE,
    are_shares,
    best_in_graph,
    best_two,
    probabilities,
    probabilities_in_graph,
)
from trtsmith.tasks.steps.metadata import Metadata
from trtsmith.tasks.steps.placement import Placement

if TYPE_CHECKING:
    from trtsmith.graph.terms import Term
    from trtsmith.tasks.results.drawing import Canvas


def are_read(steps: np.ndarray, blank: int) -> np.ndarray:
    """Tell which steps' classes are characters: no blank, and no repeat of the step before."""
    return (steps != blank) & (np.diff(steps.astype(np.int64), prepend=-1) != 0)


class Text(DecodedTask):
    name, stated_as, metric = "text", stated.TRANSCRIPT, "text"

    def answer(self, sample: Sample) -> Answer | None:
        if sample.is_decoded:
            count = sample.outputs["count"]
            answer: Answer = {name: sample.outputs[name][:count] for name in ("scores", "labels")}
            text = {"text": "".join(sample.names(answer["labels"]))} if sample.labels else {}
            return answer | {"count": count} | text
        logits, processor = sample.logits, sample.processor
        if logits.ndim != 2:
            return None
        if sample.item and processor.pads:
            logits = logits[: (sample.item.length - processor.window) // processor.stride + 1]
        steps = logits.argmax(-1)
        return {"text": "".join(sample.names(steps[are_read(steps, processor.pad_id)])).strip()}

    def choose(
        self, outputs: Arrays, steps: Steps, options: StepOptions, metadata: Metadata
    ) -> Decoding:
        name, scores = only_output(
            outputs, lambda a: a.dtype.kind == "f" and a.ndim == 3, "scores by step and character"
        )
        count = scores.shape[2]
        blank = (
            count - 1 if np.mean(scores.argmax(2) == count - 1) > 0.5 else 0
        )  # It wins most steps.
        return Decoding(
            "text", (name,), count, 2, "none" if are_shares(scores) else "softmax", blank=blank
        )

    def as_stated(self, decoding: Decoding, processor: Processor) -> Decoding:
        return replace(decoding, activation="softmax", blank=processor.pad_id)

    def by_class(self, labels: tuple[str, ...], decoding: Decoding) -> tuple[str, ...]:
        """Add CTC's blank, and PaddleOCR's space."""
        labels = without_blank_lines(labels, decoding.classes)
        if (lacking := decoding.classes - len(labels)) not in (1, 2):
            return labels
        labels = (*labels, " ") if lacking == 2 else labels
        return (*labels[: decoding.blank], "", *labels[decoding.blank :])

    def graph(
        self, own: Sequence["Term"], decoding: Decoding, placement: Placement | None
    ) -> dict[str, "Term"]:
        chances = probabilities_in_graph(own[0], decoding.activation)
        best, chosen = best_in_graph(chances, 2)
        steps = chosen.size(1).count()
        repeats = chosen.equals(chosen.take((steps - 1).at_least(0), 1)) & (steps > 0)
        read = ~(repeats | chosen.equals(decoding.blank))
        ones = read.astype(np.int32)
        so_far, count = ones.op("CumSum", 1), ones.reduce("Sum", 1)
        # What is not read goes behind the rest, so that no two steps share a place.
        places = (so_far - 1).where(read, count.trailing(1) + steps.astype(np.int32) - so_far)

        def packed(values: "Term") -> "Term":
            return values.op("ScatterElements", places, values.where(read, 0), axis=1)

        return {"labels": packed(chosen.astype(np.int32)), "scores": packed(best), "count": count}

    def reference(
        self, own: Sequence[np.ndarray], decoding: Decoding, placement: Placement | None
    ) -> Arrays:
        best, chosen, second, _next = best_two(probabilities(own[0], decoding.activation))
        labels, scores = np.zeros(chosen.shape, np.int32), np.zeros(chosen.shape, np.float32)
        count = np.zeros(len(chosen), np.int32)
        for row, steps in enumerate(chosen):
            read = are_read(steps, decoding.blank)
            count[row] = read.sum()
            labels[row, : count[row]], scores[row, : count[row]] = steps[read], best[row, read]
        evidence = np.stack([best, second], -1)
        return {"labels": labels, "scores": scores, "count": count, EVIDENCE: evidence}

    def compare(
        self, found: Arrays, expected: Arrays, decoding: Decoding, rounding: Rounding
    ) -> Finding:
        (ours, scores), (theirs, chances) = (
            [side[name][: max(side["count"], 0)] for name in ("labels", "scores")]
            for side in (found, expected)
        )
        total, ties = max(len(ours), len(theirs)), int(rounding.ties(*expected[EVIDENCE].T).sum())
        if not np.array_equal(ours, theirs):
            return Finding({"": (max(edits(ours.tolist(), theirs.tolist()) - ties, 0), total)}, {})
        misses = max(int((~rounding.admits(scores, chances)).sum()) - ties, 0)
        return Finding({"": (misses, total)}, {} if ties else {"scores": (scores, chances)})

    def silence(self, references: Sequence[Arrays]) -> str | None:
        return None if any(each["count"].any() for each in references) else "reads no text in"

    def draw(self, canvas: "Canvas", answer: Answer) -> None:
        canvas.write(answer["text"] if "text" in answer else " ".join(map(str, answer["labels"])))


TASK = Text()
