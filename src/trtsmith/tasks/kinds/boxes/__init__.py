"""`boxes`, `scores`, `labels` and `count`, best first, in the frame's pixels.

`best` holds the corners and the score of the best candidate, even if that is not kept. It shows how
near an empty frame came, and so lets any frame check the network.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.core.tensors import quoted
from trtsmith.errors import InputError
from trtsmith.formats.options.groups import StepOptions
from trtsmith.formats.records import Decoding, Steps
from trtsmith.tasks.comparing import Finding, Rounding
from trtsmith.tasks.contract import Answer, DecodedTask, Sample
from trtsmith.tasks.kinds.boxes.comparing import compare
from trtsmith.tasks.kinds.boxes.decoding import (
    ORIENTED,
    SUPPRESSED,
    boxes_in_picture,
    overlaps,
    reference,
)
from trtsmith.tasks.kinds.boxes.in_graph import chosen_in_graph
from trtsmith.tasks.kinds.boxes.layouts import APART, Clues, box_decoding
from trtsmith.tasks.steps.metadata import Metadata, is_ultralytics
from trtsmith.tasks.steps.placement import Placement

if TYPE_CHECKING:
    from trtsmith.graph.terms import Term
    from trtsmith.tasks.results.drawing import Canvas

_DECODED_AS = {"detect": "boxes", "pose": "poses", "segment": "instances", "obb": ORIENTED}
_SURE, _SAME_BOX = 0.5, 0.8


class Boxes(DecodedTask):
    name, metric, in_pixels = "boxes", "boxes", True
    has_idle_rows = True
    of_ultralytics = "detect"  # Its name for the task.

    def answer(self, sample: Sample) -> Answer | None:
        if not sample.is_decoded:
            return None
        outputs, count = self.in_picture(sample), sample.outputs["count"]
        answer: Answer = {n: a[:count] for n, a in outputs.items() if n not in ("count", "best")}
        names = {"names": sample.names(answer["labels"])} if sample.labels else {}
        return answer | {"count": count} | names

    def in_picture(self, sample: Sample) -> Arrays:
        outputs = dict(sample.outputs)
        if placement := sample.placement:
            boxes, ends = boxes_in_picture(outputs["boxes"], placement), placement.size[::-1] * 2
            boxes = boxes if self.name == ORIENTED else boxes.clip(0, np.array(ends, np.float32))
            outputs["boxes"] = boxes * (outputs["scores"] > 0)[:, None]
        return outputs

    def graph(
        self, own: Sequence["Term"], decoding: Decoding, placement: Placement | None
    ) -> dict[str, "Term"]:
        return chosen_in_graph(own, decoding, placement).outputs

    def reference(
        self, own: Sequence[np.ndarray], decoding: Decoding, placement: Placement | None
    ) -> Arrays:
        return reference(own, decoding, placement)

    def compare(
        self, found: Arrays, expected: Arrays, decoding: Decoding, rounding: Rounding
    ) -> Finding:
        are_right = functools.partial(self.extras_hold, found, expected, decoding, rounding)
        return compare(found, expected, decoding, rounding, are_right)

    def extras_hold(
        self,
        found: Arrays,
        expected: Arrays,
        decoding: Decoding,
        rounding: Rounding,
        partners: np.ndarray,
    ) -> np.ndarray | bool:
        """Judge what else each box has, by its partner among the evidence's rows."""
        return True

    def agrees(self, ours: Answer, theirs: Answer, slack: float) -> bool:
        """Find each side's sure boxes on the other. A library may give a box for each class."""
        found = [
            [np.asarray(side[n]) for n in ("boxes", "scores", "labels")] for side in (ours, theirs)
        ]
        least = max(_SURE, min(theirs["scores"], default=0) + 3 * slack)
        for (boxes, scores, labels), (others, rivals, names) in (found, found[::-1]):
            for row in np.flatnonzero(scores > least):
                if (scores[(boxes == boxes[row]).all(1)] > scores[row]).any():
                    continue
                near = ~(overlaps(boxes[row, None], others)[0] < _SAME_BOX) & (names == labels[row])
                if not (abs(rivals[near] - scores[row]) <= 3 * slack).any():
                    return False
        return True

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
        told = (
            metadata.get("task", self.of_ultralytics)
            if is_ultralytics(metadata)
            else self.of_ultralytics
        )
        has_more = self.name == "boxes" and told in ("segment", "pose")
        if told != self.of_ultralytics and not has_more:
            right = _DECODED_AS.get(told, "classes")
            raise InputError(f"The model's task is {told!r}. Write --decode {right}.")
        sides = [side.opt for side in steps.sides] if steps.picture else ()
        clues = Clues(
            options.box_layout, len(steps.labels), metadata, sides, None if has_more else 0
        )
        decoding = replace(self.layout_of(outputs, clues), kind=self.name)  # type: ignore[arg-type]
        if decoding.strides and any(side.min != side.max for side in steps.sides):
            raise InputError("YOLOX's grids need pictures of one size. Fix it with --shape.")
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

    def layout_of(self, outputs: Arrays, clues: Clues) -> Decoding:
        return box_decoding(outputs, clues)

    def notes(self, decoding: Decoding, options: StepOptions, metadata: Metadata) -> Iterator[str]:
        yield f"The boxes are read as {decoding.layout} gives them. --box-layout names another."
        if (whole := _DECODED_AS.get(metadata.get("task", ""), self.name)) != self.name:
            yield f"Only the model's boxes are decoded. --decode {whole} gives all of its answer."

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
        for row in reversed(range(answer["count"])):  # The best ends up on top.
            self.draw_one(canvas, answer, row, f"{names[row]} {answer['scores'][row]:.2f}")

    def draw_one(self, canvas: "Canvas", answer: Answer, row: int, caption: str) -> None:
        canvas.box(answer["boxes"][row], int(answer["labels"][row]), caption)


TASK = Boxes()


def one_table(outputs: Arrays, clues: Clues, name: str) -> Decoding:
    """Read the layout of a model whose boxes have `extras`, as only Ultralytics' two can."""
    tables = {each: array for each, array in outputs.items() if array.ndim == 3}
    if (decoding := box_decoding(tables, clues)).layout not in ("yolov8", "end-to-end"):
        raise InputError(
            f"--decode {name} reads the layouts yolov8 and end-to-end, and this model has "
            f"{decoding.layout}. Use --decode boxes."
        )
    return decoding
