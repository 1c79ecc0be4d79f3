"""Prepares a decoded image for a model: its size, the order of its channels, and its scale."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from trtsmith.errors import InputError
from trtsmith.spec.groups import Preprocessing

_BARS = 114  # The grey that detectors are trained to see beside a letterboxed picture.


def fitted(
    image: Image.Image, sizes: Sequence[int | None], how: Preprocessing, white: float = 255
) -> np.ndarray:
    """Bring an image to this height and width. Where one is None, it keeps its own."""
    height, width = sizes
    size, smooth = (width or image.width, height or image.height), Image.Resampling.BILINEAR
    if how.fit == "crop":
        return np.asarray(ImageOps.fit(image, size, smooth))
    if how.fit == "letterbox":
        grey = (round(_BARS * white / 255),) * len(image.getbands())
        return np.asarray(ImageOps.pad(image, size, smooth, grey))
    return np.asarray(image.resize(size, smooth))


def normalised(
    pixels: np.ndarray, mean: Sequence[float], std: Sequence[float], unit: float = 255
) -> np.ndarray:
    """Compute `(pixel / unit - mean) / std`, with the channels last."""
    if not {len(mean), len(std)} <= {1, pixels.shape[-1]}:
        raise InputError(
            f"The images have {pixels.shape[-1]} channels. Give --mean and --std one number each, "
            "or one for each channel."
        )
    return (pixels - unit * np.array(mean, np.float32)) / (unit * np.array(std, np.float32))
