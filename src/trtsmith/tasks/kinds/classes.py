"""The best classes. Decoded, they are `labels` and `scores`, best first along the last axis."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.errors import InputError
from trtsmith.formats import processor as stated
from trtsmith.formats.options.groups import StepOptions
from trtsmith.formats.processor import Processor
from trtsmith.formats.records import Decoding, Steps
from trtsmith.tasks.choosing import only_output
from trtsmith.tasks.comparing import Finding, Rounding
from trtsmith.tasks.contract import Answer, DecodedTask, Sample
from trtsmith.tasks.scores import EVIDENCE, are_shares, probabilities, probabilities_in_graph, short
from trtsmith.tasks.steps.metadata import Metadata
from trtsmith.tasks.steps.placement import Placement

if TYPE_CHECKING:
    from trtsmith.graph.terms import Term
    from trtsmith.tasks.results.drawing import Canvas

MOST = 5
FLAT = "flat"  # The layout of (N, C, 1, 1), as a network that ends in a convolution gives it.


class Classes(DecodedTask):
    name, metric, may_be_cut = stated.CLASSES, "top1", True

    def answer(self, sample: Sample) -> Answer | None:
        if sample.is_decoded:
            answer = {name: sample.outputs[name] for name in ("scores", "labels")}
            if sample.labels:
                answer["names"] = sample.names(answer["labels"])
            if answer["labels"].ndim > 1:
                return answer
            best = sample.label(int(answer["labels"][0])), short(answer["scores"][0])
            return dict(zip(("label", "score"), best, strict=True)) | answer
        return _ranked(logits[None], sample)[0] if (logits := sample.logits).ndim == 1 else None

    def answers(self, samples: Sample) -> list[Answer] | None:
        return _ranked(logits, samples) if (logits := samples.logits).ndim == 2 else None

    def counts_for(self, processor: Processor) -> bool:
        return processor.activation == "softmax"

    def choose(
        self, outputs: Arrays, steps: Steps, options: StepOptions, metadata: Metadata
    ) -> Decoding:
        def is_flat(array: np.ndarray) -> bool:
            return set(array.shape[2:]) == {1}

        name, scores = only_output(
            outputs,
            lambda a: a.dtype.kind == "f" and (a.ndim in (2, 3) or is_flat(a)),
            "class scores",
        )
        layout, count = (FLAT, scores.shape[1]) if is_flat(scores) else (None, scores.shape[-1])
        if are_shares(scores) and count > 1:
            return Decoding("classes", (name,), count, layout=layout)
        if count == 1:
            raise InputError(
                f"Output {name!r} holds one score, and so no best class. Drop --decode."
            )
        return Decoding("classes", (name,), count, -1, "softmax", layout)

    def as_stated(self, decoding: Decoding, processor: Processor) -> Decoding:
        return replace(decoding, activation=processor.activation)

    def graph(
        self, own: Sequence["Term"], decoding: Decoding, placement: Placement | None
    ) -> dict[str, "Term"]:
        scores = own[0].op("Flatten") if decoding.layout == FLAT else own[0]
        chances = probabilities_in_graph(scores, decoding.activation)
        best, labels = chances.largest(min(MOST, decoding.classes))
        return {"labels": labels.astype(np.int32), "scores": best}

    def reference(
        self, own: Sequence[np.ndarray], decoding: Decoding, placement: Placement | None
    ) -> Arrays:
        scores = own[0].reshape(len(own[0]), -1) if decoding.layout == FLAT else own[0]
        chances = probabilities(scores, decoding.activation)
        labels = np.argsort(-chances, kind="stable")[..., :MOST]
        best = np.take_along_axis(chances, labels, -1)
        return {"labels": labels.astype(np.int32), "scores": best, EVIDENCE: chances}

    def compare(
        self, found: Arrays, expected: Arrays, decoding: Decoding, rounding: Rounding
    ) -> Finding:
        chances, labels = expected[EVIDENCE], found["labels"]
        known = labels.clip(0, chances.shape[-1] - 1)
        theirs = np.take_along_axis(chances, known, -1)
        right = (known == labels) & rounding.ties(expected["scores"], theirs)
        right &= rounding.admits(found["scores"], theirs)
        distinct = (np.diff(np.sort(labels)) != 0).all(-1)
        # The best class and its score decide. Of the others, most must be right.
        rows = right[..., 0] & distinct & (right.mean(-1) > 0.5)
        return Finding({"": (int((~rows).sum()), rows.size)}, {"scores": (found["scores"], theirs)})

    def draw(self, canvas: "Canvas", answer: Answer) -> None:
        names = answer["names" if "names" in answer else "labels"]
        canvas.write(f"{np.ravel(names)[0]} {np.ravel(answer['scores'])[0]:.2f}")


TASK = Classes()


def _ranked(logits: np.ndarray, model: Sample) -> list[Answer]:
    """Answer each row. Of classes that share a label, the best counts."""
    least = np.sort(logits)[:, -MOST:][:, :1]  # Sorting stably is quick only where most are equal.
    best, answers = (
        np.argsort(np.where(logits < least, np.inf, -logits), kind="stable")[:, :MOST],
        [],
    )
    chances = np.take_along_axis(probabilities(logits, model.processor.activation), best, -1)
    for labels, scores in zip(model.names(best), chances.tolist(), strict=True):
        ranked: dict[str, float] = {}
        for label, score in zip(labels, scores, strict=True):
            ranked.setdefault(label, short(score))
        answers.append({"label": labels[0], "score": ranked[labels[0]], "scores": ranked})
    return answers
