"""Boxes with `keypoints`: x and y in the frame's pixels, and a score if the model gives one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.errors import InputError
from trtsmith.formats.records import Decoding
from trtsmith.tasks.comparing import Rounding
from trtsmith.tasks.contract import Answer, Sample
from trtsmith.tasks.kinds.boxes import Boxes, one_table
from trtsmith.tasks.kinds.boxes.comparing import reach_of
from trtsmith.tasks.kinds.boxes.decoding import (
    BOUNDS,
    RANK,
    kept_rows,
    reference,
)
from trtsmith.tasks.kinds.boxes.in_graph import chosen_in_graph, in_picture
from trtsmith.tasks.kinds.boxes.layouts import Clues
from trtsmith.tasks.scores import EVIDENCE
from trtsmith.tasks.steps.metadata import stated
from trtsmith.tasks.steps.placement import Placement

if TYPE_CHECKING:
    from trtsmith.graph.terms import Term
    from trtsmith.tasks.results.drawing import Canvas

_SEEN = 0.5  # A point with a lower score is not drawn.


class Poses(Boxes):
    name, of_ultralytics = "poses", "pose"

    def layout_of(self, outputs: Arrays, clues: Clues) -> Decoding:
        shape = stated(clues.metadata, "kpt_shape")
        if not (isinstance(shape, list) and len(shape) == 2 and shape[1] in (2, 3)):
            shape = None
        if not clues.classes:
            raise InputError(
                "Key points follow the scores, so --decode poses needs --labels. Add it."
            )
        decoding = one_table(
            outputs, clues._replace(extras=shape and shape[0] * shape[1]), self.name
        )
        rows = np.moveaxis(outputs[decoding.outputs[0]], decoding.class_axis, 2)
        points = rows[..., 4 + (decoding.classes or 2) :]
        thirds, count = points[..., 2::3], points.shape[2]
        size = shape[1] if shape else 3 if ((thirds >= 0) & (thirds <= 1)).all() else 2
        if not count or count % size:
            raise InputError(
                f"{count} columns follow the scores, which are no key points. Check --labels, or "
                "use --decode boxes."
            )
        return replace(decoding, extras=(count // size, size))

    def graph(
        self, own: Sequence["Term"], decoding: Decoding, placement: Placement | None
    ) -> dict[str, "Term"]:
        chosen = chosen_in_graph(own, decoding, placement)
        assert chosen.extras is not None
        points = chosen.extras.op("Reshape", [0, 0, *decoding.extras])
        columns = [points.take([index], 3) for index in range(decoding.extras[1])]
        if placement:
            columns[:2] = map(in_picture, columns[:2], placement[::-1])
        joined = columns[0].op("Concat", *columns[1:], axis=3)
        return chosen.outputs | {"keypoints": chosen.or_zero(joined, 2)}

    def reference(
        self, own: Sequence[np.ndarray], decoding: Decoding, placement: Placement | None
    ) -> Arrays:
        found = reference(own, decoding, placement)
        table = found[EVIDENCE]
        points = table[..., RANK + 1 :].reshape(*table.shape[:2], *decoding.extras)
        table[..., RANK + 1 :] = _moved(points, placement).reshape(*table.shape[:2], -1)
        kept = kept_rows(table, decoding.max_boxes)[..., RANK + 1 :]
        return found | {"keypoints": kept.reshape(len(table), -1, *decoding.extras)}

    def extras_hold(
        self,
        found: Arrays,
        expected: Arrays,
        decoding: Decoding,
        rounding: Rounding,
        partners: np.ndarray,
    ) -> np.ndarray:
        ours = found["keypoints"][: len(partners)]
        theirs = partners[:, RANK + 1 :].reshape(ours.shape)
        reach = reach_of(partners[:, :4], expected[BOUNDS], rounding).max(1)
        near = np.abs(ours - theirs)[..., :2] <= reach[:, None, None]
        return near.all((1, 2)) & rounding.admits(ours[..., 2:], theirs[..., 2:]).all((1, 2))

    def in_picture(self, sample: Sample) -> Arrays:
        outputs = super().in_picture(sample)
        points = _moved(outputs["keypoints"], sample.placement)
        return outputs | {"keypoints": points * (outputs["scores"] > 0)[:, None, None]}

    def draw_one(self, canvas: "Canvas", answer: Answer, row: int, caption: str) -> None:
        super().draw_one(canvas, answer, row, caption)
        for index, (x, y, *score) in enumerate(answer["keypoints"][row]):
            if min(score, default=1) >= _SEEN:
                canvas.dot(x, y, index)


TASK = Poses()


def _moved(points: np.ndarray, placement: Placement | None) -> np.ndarray:
    points = points.copy()
    for index, span in enumerate(placement[::-1] if placement else ()):
        scale = np.float32(span.own / span.scaled)
        points[..., index] = ((points[..., index] - span.start) * scale).clip(0, span.own)
    return points
