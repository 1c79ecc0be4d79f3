"""Image-like outputs as PNG: the reference, the result and their difference."""

import base64
import io
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from trtsmith.verification.results import Verification

_LEAST_SIDE, _MOST_SIDE = 8, 384
_MOST_OUTPUTS = 6
_COLOURS = np.frombuffer(bytes.fromhex("000000e69f0056b4e9009e73f0e4420072b2d55e00cc79a7"), "3u1")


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
    image.save(stream := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()
