"""A `mask` of labels at the frame's size.

Scores are brought to the size of the model's input bilinearly, and the best class is taken there.
Each pixel of the frame then gets the nearest label. A volume's scores leave the engine as they are,
since its windows must be blended before a class is taken.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.errors import InputError
from trtsmith.formats.options.groups import StepOptions
from trtsmith.formats.records import Decoding, Steps
from trtsmith.tasks.choosing import only_output
from trtsmith.tasks.comparing import Finding, Rounding, overlap
from trtsmith.tasks.contract import Answer, DecodedTask, Sample, without_blank_lines
from trtsmith.tasks.scores import (
    EVIDENCE,
    best_two,
)
from trtsmith.tasks.steps.metadata import Metadata
from trtsmith.tasks.steps.placement import Placement, Span, on_the_canvas
from trtsmith.tasks.steps.whole_numbers import count_to

if TYPE_CHECKING:
    from trtsmith.graph.terms import Term
    from trtsmith.tasks.results.drawing import Canvas

SCORES, BINARY, LABELS = "scores", "binary", "labels"  # The layouts.
RUNNER_UP = f"{EVIDENCE} of the runner-up"


class Mask(DecodedTask):
    name, metric = "mask", "dice"
    arrays, in_pixels = ("mask",), True

    def answer(self, sample: Sample) -> Answer | None:
        return self.in_picture(sample) if sample.is_decoded else None

    def in_picture(self, sample: Sample) -> Arrays:
        mask, placement = sample.outputs["mask"], sample.placement
        return {"mask": mask_in_picture(mask, placement) if placement else mask}

    def choose(
        self, outputs: Arrays, steps: Steps, options: StepOptions, metadata: Metadata
    ) -> Decoding:
        if not steps.picture:
            return _of_a_volume(outputs, steps, options)
        if steps.preprocessing.fit == "crop":
            raise InputError(
                "--fit crop hides part of the frame from the mask. Choose another fit."
            )
        name, scores = only_output(outputs, lambda a: a.ndim in (3, 4), "scores or labels by pixel")
        axis = 0 if scores.ndim == 3 else _class_axis(scores.shape, steps)
        if scores.dtype.kind in "biu":
            if axis and scores.shape[axis] > 1:
                raise InputError(f"Output {name!r} holds several masks, not one. Drop --decode.")
            return Decoding("mask", (name,), 0, axis, layout=LABELS)
        if axis and scores.shape[axis] > 1:
            return Decoding("mask", (name,), scores.shape[axis], axis, layout=SCORES)
        return _binary(name, scores, axis)

    def by_class(self, labels: tuple[str, ...], decoding: Decoding) -> tuple[str, ...]:
        if decoding.layout != BINARY:
            return super().by_class(labels, decoding)
        labels = without_blank_lines(labels, 0)
        return ("background", *labels) if len(labels) == 1 else labels

    def notes(self, decoding: Decoding, options: StepOptions, metadata: Metadata) -> Iterator[str]:
        if decoding.layout == BINARY:
            yield from super().notes(decoding, options, metadata)

    def graph(
        self, own: Sequence["Term"], decoding: Decoding, placement: Placement | None
    ) -> dict[str, "Term"]:
        assert placement is not None
        planes = own[0].astype(np.float32)
        if decoding.class_axis != 1:
            planes = planes.transpose(0, 3, 1, 2) if decoding.class_axis else planes.unsqueeze(1)
        if decoding.layout == LABELS:
            labels = planes.take(0, 1)
            for axis, size in zip((1, 2), placement.canvas, strict=True):
                span = Span(size, labels.size(axis), 0, labels.size(axis))
                labels = labels.take(on_the_canvas(span, count_to(size)), axis)
        else:
            channels = 1 if decoding.layout == BINARY else decoding.classes
            sizes = planes.joined(planes.size(0), channels, *placement.canvas)
            planes = planes.op("Resize", None, None, sizes, mode="linear")
            if decoding.layout == BINARY:
                labels = (planes.take(0, 1) > _threshold(decoding)).astype(np.float32)
            else:
                labels = planes.op("ArgMax", axis=1, keepdims=0).astype(np.float32)
        for axis, span in zip((1, 2), placement, strict=True):
            labels = labels.take(on_the_canvas(span, count_to(span.own)), axis)
        return {"mask": labels.astype(dtype_of(decoding))}  # TensorRT casts only floats to UINT8.

    def reference(
        self, own: Sequence[np.ndarray], decoding: Decoding, placement: Placement | None
    ) -> Arrays:
        assert placement is not None
        planes = (
            np.moveaxis(own[0], decoding.class_axis, 1) if decoding.class_axis else own[0][:, None]
        )
        decided = [_decided(each, decoding, placement) for each in planes]
        mask, runner_up, lead = (
            mask_in_picture(np.stack(a), placement) for a in zip(*decided, strict=True)
        )
        dtype = dtype_of(decoding)
        return {"mask": mask.astype(dtype), RUNNER_UP: runner_up.astype(dtype), EVIDENCE: lead}

    def compare(
        self, found: Arrays, expected: Arrays, decoding: Decoding, rounding: Rounding
    ) -> Finding:
        tied = (found["mask"] == expected[RUNNER_UP]) & (
            expected[EVIDENCE] < rounding.share(3, 0.1)
        )
        settled = np.where(tied, expected["mask"], found["mask"])
        tally = overlap(settled, expected["mask"], background=None)
        return Finding(tally, {"mask": (settled == expected["mask"], np.ones_like(tied))})

    def chances(self, evidence: np.ndarray) -> None:
        """Its evidence is by how much each label leads."""

    def silence(self, references: Sequence[Arrays]) -> str | None:
        ends = {int(end(each["mask"])) for each in references for end in (np.min, np.max)}
        return "gives one label to all of" if len(ends) < 2 else None

    def draw(self, canvas: "Canvas", answer: Answer) -> None:
        canvas.tint(np.asarray(answer["mask"]))


TASK = Mask()


def _binary(name: str, scores: np.ndarray, axis: int) -> Decoding:
    are_shares = 0 <= scores.min() <= scores.max() <= 1
    return Decoding("mask", (name,), 2, axis, "none" if are_shares else "sigmoid", BINARY)


def _of_a_volume(outputs: Arrays, steps: Steps, options: StepOptions) -> Decoding:
    inputs = list(steps.profiles[0].values())
    if list(map(len, inputs)) != [5]:
        raise InputError(
            "--decode mask needs a model with one input of pictures or volumes. Leave it out."
        )
    sizes = tuple(axis.opt for axis in inputs[0])
    is_last = sizes[4] < sizes[1]

    def axis_of(array: np.ndarray) -> int | None:
        window = sizes[1:4] if is_last else sizes[2:]
        if array.dtype.kind == "f" and array.shape[1:] == window:
            return 0
        own = array.shape[1:-1] if is_last else array.shape[2:]
        return (4 if is_last else 1) if array.dtype.kind == "f" and own == window else None

    name, scores = only_output(outputs, lambda a: axis_of(a) is not None, "scores by voxel")
    if not (axis := axis_of(scores) or 0) or scores.shape[axis] == 1:
        return _binary(name, scores, axis)
    if options.activation == "sigmoid":
        raise InputError(
            "Regions that each have a sigmoid may overlap, and are no one mask. Drop --decode."
        )
    return Decoding("mask", (name,), scores.shape[axis], axis, layout=SCORES)


def labels_of(scores: np.ndarray, decoding: Decoding) -> np.ndarray:
    """The classes come first."""
    labels = scores[0] > _threshold(decoding) if decoding.layout == BINARY else scores.argmax(0)
    return labels.astype(dtype_of(decoding))


def mask_in_picture(mask: np.ndarray, placement: Placement) -> np.ndarray:
    """Give each pixel of the picture the value of the canvas's nearest one."""
    rows, columns = (on_the_canvas(span, np.arange(span.own)) for span in placement)
    return mask.take(rows, -2).take(columns, -1)


def dtype_of(decoding: Decoding) -> type[np.integer]:
    return np.uint8 if 0 < decoding.classes <= 256 else np.int32


def _threshold(decoding: Decoding) -> float:
    return 0.5 if decoding.activation == "none" else 0.0


def _decided(planes: np.ndarray, decoding: Decoding, placement: Placement) -> Sequence[np.ndarray]:
    """Return each pixel's label, the next one, and by what share of a usual score it leads."""
    if decoding.layout == LABELS:
        spans = (
            Span(new, old, 0, old)
            for new, old in zip(placement.canvas, planes.shape[1:], strict=True)
        )
        labels = mask_in_picture(planes[0], Placement(*spans))
        return labels, labels, np.ones(labels.shape, np.float16)
    usual = float(np.sqrt(np.mean(np.square(planes, dtype=np.float64)))) or 1.0
    for axis, size in zip((1, 2), placement.canvas, strict=True):
        planes = stretched(planes.astype(np.float32, copy=False), axis, size)
    if decoding.layout == BINARY:
        planes = np.concatenate([np.full_like(planes, _threshold(decoding)), planes])
    best, labels, second, runner_up = best_two(np.moveaxis(planes, 0, -1))
    return labels, runner_up, ((best - second) / usual).clip(max=1).astype(np.float16)


def stretched(planes: np.ndarray, axis: int, size: int) -> np.ndarray:
    if (own := planes.shape[axis]) == size:
        return planes
    places = ((np.arange(size) + 0.5) * own / size - 0.5).clip(0, own - 1)
    first, weight = places.astype(int), (places % 1).astype(np.float32)
    lower, upper = planes.take(first, axis), planes.take(first + 1, axis, mode="clip")
    return lower + (upper - lower) * (weight[:, None] if axis == 1 else weight)


def _class_axis(shape: tuple[int, ...], steps: Steps) -> int:
    """Take the axis that is as long as the labels, or the one beside the sides, or the input's."""
    assert steps.picture is not None
    sides = tuple(side.opt for side in steps.sides)
    for first, last in (
        (shape[1] == len(steps.labels), shape[3] == len(steps.labels)),
        (shape[2:] == sides, shape[1:3] == sides),
        (shape[1] == 1, shape[3] == 1),
    ):
        if first != last:
            return 1 if first else 3
    return 3 if steps.picture.channels_last else 1
