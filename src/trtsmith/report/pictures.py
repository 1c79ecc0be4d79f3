"""The page's pictures: the reference beside the result, as image-like outputs or as boxes."""

import base64
import io
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from trtsmith.formats.records import Steps
from trtsmith.tasks.contract import decoded_samples
from trtsmith.tasks.data.images import for_viewing
from trtsmith.tasks.kinds.boxes import TASK
from trtsmith.tasks.results.drawing import COLOURS, drawn
from trtsmith.tasks.steps.images import in_channel_order
from trtsmith.verification.results import Verification

_LEAST_SIDE, _MOST_SIDE = 8, 384
_MOST_OUTPUTS = 6
_BOXES_SIDE = 480
_COLOURS = np.vstack([np.zeros((1, 3), np.uint8), COLOURS])


class Triptych(NamedTuple):
    name: str
    shown_as: str
    images: dict[str, str]  # Data URLs, by caption.


def triptychs(verification: Verification) -> Iterator[Triptych]:
    metrics = {output.name: output.metric for output in verification.cases[0].outputs}
    for name, pair in list(verification.example.items())[:_MOST_OUTPUTS]:
        reference, result = (_channels_last(array) for array in pair)
        if reference is None or result is None:
            continue
        channels = reference.shape[2]
        if channels == 1 or (channels == 3 and metrics[name] != "dice"):
            low, span = reference.min(), np.ptp(reference) or 1
            pictures = [np.clip((each - low) / span, 0, 1) * 255 for each in (reference, result)]
            shown_as = f"values from {low:.3g} to {reference.max():.3g}"
        else:
            pictures = [_COLOURS[each.argmax(2) % len(_COLOURS)] for each in (reference, result)]
            shown_as = f"the largest of {channels} channels"
        gap = np.abs(result - reference).max(2, keepdims=True)
        captions = "reference", "result", f"difference, white is {gap.max():.2g}"
        pictures.append(gap / (gap.max() or 1) * 255)
        yield Triptych(name, shown_as, dict(zip(captions, map(_url, pictures), strict=True)))


def boxes_side_by_side(verification: Verification, steps: Steps | None) -> Iterator[dict[str, str]]:
    """Yield for each of a few samples two data URLs, by caption."""
    if not (steps and steps.picture):
        return
    ours = "the engine" if verification.engine_executed else "the graph"
    for inputs, expected, found in verification._sightings:
        values = inputs[steps.picture.name][0]
        if not steps.frames:
            values = values if steps.picture.channels_last else values.transpose(1, 2, 0)
            values = in_channel_order(values, steps.preprocessing)
        picture = for_viewing(values)
        scale = _BOXES_SIDE / max(picture.size)
        picture = picture.resize([max(round(side * scale), 1) for side in picture.size])
        pair = {}
        for side, outputs in (("the source", expected), (ours, found)):
            (sample,) = decoded_samples(outputs | {"boxes": outputs["boxes"] * scale}, steps)
            count = len((answer := TASK.answer(sample) or {})["labels"])
            caption = f"{side}: {count} {'box' if count == 1 else 'boxes'}"
            pair[caption] = _encoded(drawn(picture, TASK, answer), "jpeg")
        yield pair


def _channels_last(sample: np.ndarray) -> np.ndarray | None:
    """Arrange a picture-like sample as height, width and channels. A volume is sliced."""
    array = np.nan_to_num(sample.astype(np.float32), posinf=0, neginf=0)
    if array.ndim == 4:
        array = array[:, array.shape[1] // 2]
    if array.ndim == 2 and sample.dtype.kind in "biu":
        array = array[None]
    if array.ndim != 3:
        return None
    array = array if array.shape[2] <= 4 < array.shape[0] else array.transpose(1, 2, 0)
    return array if min(array.shape[:2]) >= _LEAST_SIDE else None


def _url(pixels: np.ndarray) -> str:
    image = Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)).astype(np.uint8))
    image.thumbnail((_MOST_SIDE, _MOST_SIDE))
    return _encoded(image, "png")


def _encoded(image: Image.Image, kind: str) -> str:
    image.save(stream := io.BytesIO(), kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(stream.getvalue()).decode()}"
