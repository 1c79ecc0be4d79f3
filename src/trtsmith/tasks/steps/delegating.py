"""Prepares pictures with a pretrained model's own image processor, from its stored settings."""

import functools
import importlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trtsmith.core.arrays import pixel_values
from trtsmith.errors import InputError, UnavailableError
from trtsmith.formats.options.groups import FOR_IMAGES, Preprocessing


def own_processor(stored: Mapping[str, Any]) -> Callable[[Any], np.ndarray]:
    """Return a function from a PIL image to the model's input, with the channels first."""
    return _opened(json.dumps(stored))


def refuse_image_options(how: Preprocessing) -> None:
    if name := next((name for name in how.given() if name in FOR_IMAGES), None):
        raise InputError(
            f"This model's own image processor prepares its pictures, so "
            f"--{name.replace('_', '-')} cannot apply. Leave it out, or build from the library's "
            "files with your own --fit."
        )


@functools.lru_cache(4)
def _opened(stored: str) -> Callable[[Any], np.ndarray]:
    library, name, settings = (json.loads(stored)[key] for key in ("library", "name", "settings"))
    try:
        if library == "timm":
            transform = importlib.import_module("timm.data").create_transform(**settings)
            return lambda picture: transform(picture).numpy()
        if not name.removesuffix("Pil").removesuffix("Fast").endswith("ImageProcessor"):
            raise InputError(f"{name!r} is no image processor. Build the model again.")
        processor = getattr(importlib.import_module("transformers"), name).from_dict(settings)
    except (AttributeError, ImportError) as error:
        needs = library if name.endswith("Pil") else f"{library} torchvision"
        raise UnavailableError(
            f"This model's pictures are prepared by {name} of {library}, which cannot be loaded "
            f"here. Install it: pip install --upgrade {needs}"
        ) from error
    return functools.partial(pixel_values, processor)
