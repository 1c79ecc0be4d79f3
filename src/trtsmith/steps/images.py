"""Prepares a decoded image for a model: its size, the order of its channels, and its scale."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from trtsmith.errors import InputError
from trtsmith.spec.groups import Preprocessing

_BARS = 114  # The grey that detectors are trained to see beside a letterboxed picture.


def fitted(image: Image.Image, sizes: Sequence[int | None], how: Preprocessing) -> Image.Image:
    """Bring an image to this height and width. Where one is None, it keeps its own."""
    height, width = sizes
    size, smooth = (width or image.width, height or image.height), Image.Resampling.BILINEAR
    if how.fit == "crop":
        return ImageOps.fit(image, size, smooth)
    if how.fit == "letterbox":
        return ImageOps.pad(image, size, smooth, (_BARS,) * len(image.getbands()))
    return image.resize(size, smooth)


def pixels_of(image: Image.Image, how: Preprocessing) -> np.ndarray:
    array = np.atleast_3d(np.asarray(image))
    return array[..., [2, 1, 0, 3][: array.shape[2]]] if how.bgr and array.shape[2] > 1 else array


def normalised(pixels: np.ndarray, mean: Sequence[float], std: Sequence[float]) -> np.ndarray:
    """Compute `(pixel / 255 - mean) / std`, with the channels last."""
    if not {len(mean), len(std)} <= {1, pixels.shape[-1]}:
        raise InputError(
            f"The images have {pixels.shape[-1]} channels. Give --mean and --std one number each, "
            "or one for each channel."
        )
    return (pixels - 255 * np.array(mean, np.float32)) / (255 * np.array(std, np.float32))
