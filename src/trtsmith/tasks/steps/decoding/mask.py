"""A `mask` of labels at the frame's size.

Scores are brought to the size of the model's input bilinearly, and the best class is taken there.
Each pixel of the frame then gets the nearest label.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.formats.records import Decoding
from trtsmith.tasks.steps.answers import mask_in_picture
from trtsmith.tasks.steps.decoding.scores import EVIDENCE, best_two
from trtsmith.tasks.steps.placement import Placement, Span, on_the_canvas
from trtsmith.tasks.steps.whole_numbers import count_to

if TYPE_CHECKING:
    from trtsmith.graph.terms import Term

SCORES, BINARY, LABELS = "scores", "binary", "labels"  # The layouts.
RUNNER_UP = f"{EVIDENCE} of the runner-up"


def dtype_of(decoding: Decoding) -> type[np.integer]:
    return np.uint8 if 0 < decoding.classes <= 256 else np.int32


def _threshold(decoding: Decoding) -> float:
    return 0.5 if decoding.activation == "none" else 0.0


def reference(own: Sequence[np.ndarray], decoding: Decoding, placement: Placement) -> Arrays:
    planes = np.moveaxis(own[0], decoding.class_axis, 1) if decoding.class_axis else own[0][:, None]
    decided = [_decided(each, decoding, placement) for each in planes]
    mask, runner_up, lead = (
        mask_in_picture(np.stack(a), placement) for a in zip(*decided, strict=True)
    )
    dtype = dtype_of(decoding)
    return {"mask": mask.astype(dtype), RUNNER_UP: runner_up.astype(dtype), EVIDENCE: lead}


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
        planes = _stretched(planes.astype(np.float32, copy=False), axis, size)
    if decoding.layout == BINARY:
        planes = np.concatenate([np.full_like(planes, _threshold(decoding)), planes])
    best, labels, second, runner_up = best_two(np.moveaxis(planes, 0, -1))
    return labels, runner_up, ((best - second) / usual).clip(max=1).astype(np.float16)


def _stretched(planes: np.ndarray, axis: int, size: int) -> np.ndarray:
    if (own := planes.shape[axis]) == size:
        return planes
    places = ((np.arange(size) + 0.5) * own / size - 0.5).clip(0, own - 1)
    first, weight = places.astype(int), (places % 1).astype(np.float32)
    lower, upper = planes.take(first, axis), planes.take(first + 1, axis, mode="clip")
    return lower + (upper - lower) * (weight[:, None] if axis == 1 else weight)


def graph(own: Sequence["Term"], decoding: Decoding, placement: Placement) -> dict[str, "Term"]:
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
