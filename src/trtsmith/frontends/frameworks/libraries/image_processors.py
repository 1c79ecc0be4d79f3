"""Reads the options for images that an image processor of transformers suggests."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import transformers
from PIL import Image

from trtsmith.core.arrays import pixel_values
from trtsmith.core.shapes import Range
from trtsmith.frontends.frameworks.libraries.pretrained import (
    Facts,
    pictures,
    trial_picture,
)

_FILTERS: dict[Any, str] = {
    Image.Resampling.BILINEAR: "bilinear",
    Image.Resampling.BICUBIC: "bicubic",
}
_UNCROPPED_FROM = 384  # From this size on, a processor with `crop_pct` stretches the picture.


def prepared(processor: Any, items: Sequence[Image.Image]) -> list[dict[str, np.ndarray]]:
    """Give nothing for a picture of which it makes no single input."""
    found = [dict[str, np.ndarray]() for _ in items]
    for inputs, picture in zip(found, items, strict=True):
        with contextlib.suppress(ArithmeticError, RuntimeError, ValueError):
            inputs["pixel_values"] = pixel_values(processor, picture)
    return found


def with_image_processor(facts: Facts, processor: Any, channels: int = 3) -> Facts:
    """Add the options that its settings suggest. Only a trial can show that they do as it does."""
    picture = Image.fromarray(trial_picture()).convert("L" if channels == 1 else "RGB")
    try:
        shape = pixel_values(processor, picture).shape
    except Exception as error:  # It may need more than a picture, or give other inputs.
        fault = f"{type(error).__name__}: {error}"
        return replace(facts, processor=replace(facts.processor, picture_fault=fault))
    preparation, sides = _geometry(processor, shape[1:])
    if resample := _FILTERS.get(getattr(processor, "resample", None)):
        preparation["resample"] = resample
    if getattr(processor, "do_flip_channel_order", False):
        preparation["bgr"] = True
    inputs = {"pixel_values": pictures(shape[0], *sides)}
    preparation |= _levels(processor)
    name, stored = type(processor).__name__, None
    if getattr(transformers, name, None) is type(processor):  # A repository's code is not stored.
        settings = json.loads(processor.to_json_string())
        stored = {"library": "transformers", "name": name, "settings": settings}
    return replace(facts, inputs=inputs, preparation=preparation, image_processor=stored)


def _geometry(processor: Any, shape: tuple[int, ...]) -> tuple[dict[str, Any], list[Range]]:
    """Return how a picture is scaled and cropped, and the ranges of its height and width."""
    size: Any = getattr(processor, "size", None)
    size = size if hasattr(size, "get") else {}
    short, long = size.get("shortest_edge"), size.get("longest_edge")
    fixed, crops = list(map(Range.fixed, shape)), getattr(processor, "do_center_crop", False)
    if short and (share := getattr(processor, "crop_pct", None)):
        cropped = {"fit": "crop", "short_side": int(short / share), "floor_crop": True}
        return cropped if short < _UNCROPPED_FROM else {"fit": "resize"}, fixed
    if short and crops:
        return {"fit": "crop", "short_side": short, "floor_crop": True}, fixed
    if not short or short > 2 * max(shape):  # Some processors count pixels under that name.
        return {"fit": "resize"}, fixed
    long = long or 2 * short
    sides = [Range(short // 4, min(side, long), long) for side in shape]
    return {"fit": "aspect", "short_side": short}, sides


def _levels(processor: Any) -> dict[str, Any]:
    """Return the mean and the deviation, for pixels from 0 to 1 if the processor scales to that."""
    white = 255 * (processor.rescale_factor if getattr(processor, "do_rescale", False) else 1)
    mean, std = np.zeros(1), np.ones(1)
    if getattr(processor, "do_normalize", False):
        mean, std = np.ravel(processor.image_mean), np.ravel(processor.image_std)
    return {"mean": (mean / white).round(9).tolist(), "std": (std / white).round(9).tolist()}
