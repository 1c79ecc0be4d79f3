"""Boxes with `angles`: each is turned about its centre, clockwise on the screen, in radians."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.errors import InputError
from trtsmith.formats.options.groups import StepOptions
from trtsmith.formats.records import Decoding, Steps
from trtsmith.tasks.comparing import Rounding
from trtsmith.tasks.contract import Answer, Sample
from trtsmith.tasks.kinds.boxes import Boxes, one_table
from trtsmith.tasks.kinds.boxes.comparing import reach_of
from trtsmith.tasks.kinds.boxes.decoding import (
    BOUNDS,
    ORIENTED,
    SUPPRESSED,
    kept_rows,
    reference,
)
from trtsmith.tasks.kinds.boxes.in_graph import chosen_in_graph
from trtsmith.tasks.kinds.boxes.layouts import Clues
from trtsmith.tasks.scores import EVIDENCE
from trtsmith.tasks.steps.metadata import Metadata
from trtsmith.tasks.steps.placement import Placement

if TYPE_CHECKING:
    from trtsmith.graph.terms import Term
    from trtsmith.tasks.results.drawing import Canvas

_CANDIDATES = 2048  # Every pair of them is compared.


class OrientedBoxes(Boxes):
    name, of_ultralytics = ORIENTED, "obb"

    def choose(
        self, outputs: Arrays, steps: Steps, options: StepOptions, metadata: Metadata
    ) -> Decoding:
        if steps.picture and steps.preprocessing.fit in (None, "resize"):
            raise InputError("A stretched picture has other angles. Add --fit letterbox.")
        decoding = super().choose(outputs, steps, options, metadata)
        if decoding.layout not in SUPPRESSED or decoding.max_candidates:
            return decoding
        rows = outputs[decoding.outputs[0]].shape[3 - decoding.class_axis]
        is_fixed = steps.picture and all(side.min == side.max for side in steps.sides)
        return replace(decoding, max_candidates=min(rows, _CANDIDATES) if is_fixed else _CANDIDATES)

    def layout_of(self, outputs: Arrays, clues: Clues) -> Decoding:
        return replace(one_table(outputs, clues._replace(extras=1), self.name), extras=(1,))

    def graph(
        self, own: Sequence["Term"], decoding: Decoding, placement: Placement | None
    ) -> dict[str, "Term"]:
        chosen = chosen_in_graph(own, decoding, placement)
        assert chosen.extras is not None
        return chosen.outputs | {"angles": chosen.or_zero(chosen.extras.take(0, 2), 0)}

    def reference(
        self, own: Sequence[np.ndarray], decoding: Decoding, placement: Placement | None
    ) -> Arrays:
        found = reference(own, decoding, placement)
        return found | {"angles": kept_rows(found[EVIDENCE], decoding.max_boxes)[..., -1]}

    def extras_hold(
        self,
        found: Arrays,
        expected: Arrays,
        decoding: Decoding,
        rounding: Rounding,
        partners: np.ndarray,
    ) -> np.ndarray:
        """A turn may move a corner as far as rounding may move an edge."""
        turn = np.abs(found["angles"][: len(partners)] - partners[:, -1])
        radius = np.hypot(*(partners[:, 2:4] - partners[:, :2]).T) / 2
        return turn * radius <= reach_of(partners[:, :4], expected[BOUNDS], rounding).max(1)

    def answer(self, sample: Sample) -> Answer | None:
        if not (answer := super().answer(sample)):
            return None
        x1, y1, x2, y2 = answer["boxes"].T
        upright = np.stack([x1 + 1j * y1, x2 + 1j * y1, x2 + 1j * y2, x1 + 1j * y2], 1)
        centres = upright.mean(1, keepdims=True)
        turned = centres + (upright - centres) * np.exp(1j * answer["angles"])[:, None]
        return answer | {"corners": np.stack([turned.real, turned.imag], 2).astype(np.float32)}

    def draw_one(self, canvas: "Canvas", answer: Answer, row: int, caption: str) -> None:
        canvas.outline(answer["corners"][row], int(answer["labels"][row]), caption)


TASK = OrientedBoxes()
