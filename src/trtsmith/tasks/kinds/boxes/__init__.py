"""`boxes`, `scores`, `labels` and `count`, best first, in the frame's pixels.

`best` holds the corners and the score of the best candidate, even if that is not kept. It shows how
near an empty frame came, and so lets any frame check the network.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.core.tensors import quoted
from trtsmith.errors import InputError
from trtsmith.formats.options.groups import StepOptions
from trtsmith.formats.records import Decoding, Steps
from trtsmith.tasks.contract import Answer, DecodedTask, Sample
from trtsmith.tasks.kinds.boxes.comparing import compare
from trtsmith.tasks.kinds.boxes.decoding import SUPPRESSED, boxes_in_picture, graph, reference
from trtsmith.tasks.kinds.boxes.layouts import APART, box_decoding
from trtsmith.tasks.steps.metadata import Metadata

if TYPE_CHECKING:
    from trtsmith.tasks.results.drawing import Canvas


class Boxes(DecodedTask):
    name, metric, in_pixels = "boxes", "boxes", ("boxes",)
    has_idle_rows = True
    graph, reference, compare = staticmethod(graph), staticmethod(reference), staticmethod(compare)

    def answer(self, sample: Sample) -> Answer | None:
        if not sample.is_decoded:
            return None
        count, placement = sample.outputs["count"], sample.placement
        answer: Answer = {n: sample.outputs[n][:count] for n in ("boxes", "scores", "labels")}
        if placement:
            ends = np.array(placement.size[::-1] * 2, np.float32)
            answer["boxes"] = boxes_in_picture(answer["boxes"], placement).clip(0, ends)
        names = {"names": sample.names(answer["labels"])} if sample.labels else {}
        return answer | {"count": count} | names

    def warning(self, sample: Sample) -> str | None:
        if (most := len(sample.outputs["boxes"])) != sample.outputs["count"]:
            return None
        return (
            f"Some pictures reach the limit of {most} boxes, and may hold more. "
            "Build with a larger --max-boxes or --min-score."
        )

    def choose(
        self, outputs: Arrays, steps: Steps, options: StepOptions, metadata: Metadata
    ) -> Decoding:
        decoding = box_decoding(outputs, options.box_layout, len(steps.labels), metadata)
        if decoding.layout == APART:
            raise InputError(
                f"The model gives boxes and scores apart, in {quoted(decoding.outputs)}, and not "
                "as DETR does. Name the layout with --box-layout, or leave --decode out."
            )
        for flag, value in ("--iou", options.iou), ("--max-candidates", options.max_candidates):
            if value is not None and decoding.layout not in SUPPRESSED:
                raise InputError(f"A {decoding.layout} detector needs no suppression. Drop {flag}.")
        given, names = (
            options.part(StepOptions).given(),
            ("min_score", "iou", "max_boxes", "max_candidates"),
        )
        return replace(decoding, **{name: given[name] for name in names if name in given})

    def notes(self, decoding: Decoding, options: StepOptions, metadata: Metadata) -> Iterator[str]:
        yield f"The boxes are read as {decoding.layout} gives them. --box-layout names another."
        if metadata.get("task") in ("segment", "pose"):
            yield f"Only the boxes of this model for {metadata['task']} are decoded."

    def chances(self, evidence: np.ndarray) -> np.ndarray:
        return evidence[:, 4]

    def weakness(self, references: Sequence[Arrays]) -> str | None:
        if any(each["count"].any() for each in references):
            return None
        return (
            "The source finds no boxes in these samples, so only its best candidate in each "
            "was compared. Give --data with pictures that show its objects."
        )

    def draw(self, canvas: "Canvas", answer: Answer) -> None:
        names = answer["names" if "names" in answer else "labels"]
        found = zip(answer["boxes"], answer["labels"], names, answer["scores"], strict=True)
        for corners, label, name, score in reversed(list(found)):  # The best ends up on top.
            canvas.box(corners, int(label), f"{name} {score:.2f}")


TASK = Boxes()
