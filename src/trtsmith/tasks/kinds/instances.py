"""Boxes with `masks`.

Each box's coefficients mix the model's prototypes. The mix is stretched to the model's input, and
the mask is where it is positive within the box. The engine gives them at that size, with eight
pixels of a row in a byte, the leftmost in its highest bit.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.errors import InputError
from trtsmith.formats.options.groups import StepOptions
from trtsmith.formats.records import Decoding, Steps
from trtsmith.tasks.choosing import only_output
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
from trtsmith.tasks.kinds.boxes.in_graph import chosen_in_graph
from trtsmith.tasks.kinds.boxes.layouts import Clues
from trtsmith.tasks.kinds.mask import mask_in_picture, stretched
from trtsmith.tasks.scores import EVIDENCE
from trtsmith.tasks.steps.metadata import Metadata
from trtsmith.tasks.steps.placement import Placement
from trtsmith.tasks.steps.whole_numbers import count_to, is_known

if TYPE_CHECKING:
    from trtsmith.graph.terms import Term
    from trtsmith.tasks.results.drawing import Canvas

_USUAL_COUNT = 100  # Each row costs a mask, whether it is used or not.
_LEAST_SAME = 0.99  # Of a mask's pixels, among those that rounding cannot flip.
_PROTOTYPES, _TO_INPUT = (f"{EVIDENCE} of the {what}" for what in ("prototypes", "placement"))


class Instances(Boxes):
    name, of_ultralytics, arrays = "instances", "segment", ("masks",)

    def choose(
        self, outputs: Arrays, steps: Steps, options: StepOptions, metadata: Metadata
    ) -> Decoding:
        if not steps.picture:
            raise InputError("--decode instances needs a model of pictures. Use --decode boxes.")
        decoding = super().choose(outputs, steps, options, metadata)
        return replace(decoding, max_boxes=options.max_boxes or _USUAL_COUNT)

    def layout_of(self, outputs: Arrays, clues: Clues) -> Decoding:
        name, prototypes = only_output(outputs, lambda a: a.ndim == 4, "the masks' prototypes")
        count = prototypes.shape[1]
        decoding = one_table(outputs, clues._replace(extras=count), self.name)
        return replace(decoding, outputs=(*decoding.outputs, name), extras=(count,))

    def graph(
        self, own: Sequence["Term"], decoding: Decoding, placement: Placement | None
    ) -> dict[str, "Term"]:
        chosen, prototypes = (
            chosen_in_graph(own[:1], decoding, placement),
            own[1].astype(np.float32),
        )
        assert chosen.extras is not None and placement is not None
        (height, width), most = placement.canvas, decoding.max_boxes
        mixed = chosen.or_zero(chosen.extras, 1) @ prototypes.op("Reshape", [0, 0, -1])
        mixed = mixed.op("Reshape", mixed.joined(-1, most, prototypes.size(2), prototypes.size(3)))
        sizes = mixed.joined(mixed.size(0), most, height, width)
        inside = mixed.op("Resize", None, None, sizes, mode="linear") > 0
        for index, size in enumerate((width, height)):
            start, end = chosen.edges[index::2]
            places = count_to(size)
            places = mixed.like(places) if is_known(places) else places.astype(np.float32)
            within = (start.trailing(1) <= places) & (end.trailing(1) > places)
            inside &= within.unsqueeze(2 + index)
        bits = inside.astype(np.float32).op("Pad", np.array([0] * 7 + [7]))
        count = (width + 7) // 8
        bits = bits.op("Slice", [0], mixed.joined(8 * count), [3])
        bits = bits.op("Reshape", mixed.joined(0, 0, 0, count, 8)) * 2 ** np.arange(7, -1, -1)
        return chosen.outputs | {"masks": bits.reduce("Sum", 4).astype(np.uint8)}

    def reference(
        self, own: Sequence[np.ndarray], decoding: Decoding, placement: Placement | None
    ) -> Arrays:
        assert placement is not None
        found, prototypes = reference(own[:1], decoding, placement), own[1].astype(np.float32)
        unmoved = reference(own[:1], decoding, None)[EVIDENCE]  # In the pixels of the input.
        height, width = placement.canvas
        masks = np.zeros((len(prototypes), decoding.max_boxes, height, (width + 7) // 8), np.uint8)
        for frame, rows in enumerate(kept_rows(unmoved, decoding.max_boxes)):
            for index, row in enumerate(rows[: found["count"][frame]]):
                on = _mixed(row, prototypes[frame], placement.canvas) > 0
                masks[frame, index] = np.packbits(on & _within(row[:4], on.shape), 1)
        spans = np.array([[s.scaled / s.own, s.start, s.canvas] for s in placement[::-1] * 2])
        return found | {
            "masks": masks,
            _PROTOTYPES: prototypes,
            _TO_INPUT: np.tile(spans, (len(masks), 1, 1)),
        }

    def extras_hold(
        self,
        found: Arrays,
        expected: Arrays,
        decoding: Decoding,
        rounding: Rounding,
        partners: np.ndarray,
    ) -> np.ndarray:
        """A pixel may flip where the mix is near zero, or near an edge of the box."""
        scale, start, (width, height, *_) = expected[_TO_INPUT].T
        reaches = reach_of(partners[:, :4], expected[BOUNDS], rounding) * scale * [-1, -1, 1, 1]
        right = np.ones(len(partners), bool)
        for index, (row, reach) in enumerate(zip(partners, reaches, strict=True)):
            mixed = _mixed(row, expected[_PROTOTYPES], (int(height), int(width)))
            ours = np.unpackbits(found["masks"][index], 1, int(width)).view(bool)
            corners = row[:4] * scale + start
            margin = rounding.share(10, 0.3) * np.sqrt(np.mean(np.square(mixed)))
            must = (mixed > margin) & _within(corners - reach, mixed.shape)
            may = (mixed >= -margin) & _within(corners + reach, mixed.shape)
            wrong = np.count_nonzero(must & ~ours) + np.count_nonzero(ours & ~may)
            right[index] = wrong <= (1 - _LEAST_SAME) * np.count_nonzero(must)
        return right

    def answer(self, sample: Sample) -> Answer | None:
        """Leave out a box whose mask is empty, as Ultralytics does."""
        if not (answer := super().answer(sample)):
            return None
        assert sample.in_input is not None
        shown = np.flatnonzero(answer["masks"].any((1, 2)))
        answer = {
            key: np.asarray(rows)[shown] if key != "count" else len(shown)
            for key, rows in answer.items()
        }
        masks = np.unpackbits(answer["masks"], 2, sample.in_input.canvas[1])
        for placement in filter(None, (sample.in_input, sample.placement)):
            masks = mask_in_picture(masks, placement)
        return answer | {"masks": masks}

    def in_json(self, answer: Answer) -> Answer:
        return answer | {"masks": list(map(_run_lengths, answer["masks"]))}

    def draw_one(self, canvas: "Canvas", answer: Answer, row: int, caption: str) -> None:
        canvas.tint(answer["masks"][row] * np.int32(answer["labels"][row] + 1))
        super().draw_one(canvas, answer, row, caption)


TASK = Instances()


def _mixed(row: np.ndarray, prototypes: np.ndarray, size: Sequence[int]) -> np.ndarray:
    mixed = np.tensordot(row[RANK + 1 :], prototypes, 1)[None]
    return stretched(stretched(mixed, 2, size[1]), 1, size[0])[0]


def _within(corners: np.ndarray, size: Sequence[int]) -> np.ndarray:
    rows, columns = np.ogrid[: size[0], : size[1]]
    x1, y1, x2, y2 = corners
    return ((rows >= y1) & (rows < y2)) & ((columns >= x1) & (columns < x2))


def _run_lengths(mask: np.ndarray) -> Answer:
    """Spell it as COCO does: down the columns, and from a run of zeros."""
    changes = np.flatnonzero(np.diff(mask.ravel("F").view(np.int8), prepend=np.int8(0)))
    return {"size": list(mask.shape), "counts": np.diff([0, *changes, mask.size]).tolist()}
