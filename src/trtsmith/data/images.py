"""Image files as batches."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from trtsmith.core.arrays import is_float
from trtsmith.core.files import unreadable
from trtsmith.data.layout import Layout
from trtsmith.errors import InputError
from trtsmith.steps.preprocessing import Preprocessing

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_BARS = 114  # The grey that detectors are trained to see beside a letterboxed picture.


def read_images(
    files: Sequence[Path], layout: Layout, how: Preprocessing
) -> Iterator[tuple[np.ndarray, list[Path]]]:
    """Neighbours of one size share a batch, up to the optimal one."""
    channels = layout.channels or 3
    if channels not in _MODES:
        raise InputError(
            f"Input {layout.spec.name!r} takes {channels} channels, and images have 1, 3 or 4. "
            "Save its inputs in an .npz."
        )
    takes_floats = is_float(np.dtype(layout.spec.dtype))
    if (how.mean or how.std) and not takes_floats:
        raise InputError(f"Input {layout.spec.name!r} takes whole pixels. Drop --mean and --std.")
    if how.fit and None in layout.optimal:
        raise InputError("The model takes any size, so --fit has none to aim for. Leave it out.")
    pictures = ((_pixels(_fitted(_open(f, _MODES[channels]), layout, how), how), f) for f in files)
    for _, alike in itertools.groupby(pictures, lambda pair: pair[0].shape):
        while group := list(itertools.islice(alike, layout.batch)):
            pixels = np.stack([array for array, _ in group])
            if takes_floats:
                pixels = normalised(pixels, how.mean or (0.0,), how.std or (1.0,))
            yield layout.arranged(pixels), [file for _, file in group]


def normalised(pixels: np.ndarray, mean: Sequence[float], std: Sequence[float]) -> np.ndarray:
    """`(pixel / 255 - mean) / std`, with the channels last."""
    if not {len(mean), len(std)} <= {1, pixels.shape[-1]}:
        raise InputError(
            f"The images have {pixels.shape[-1]} channels. Give --mean and --std one number each, "
            "or one for each channel."
        )
    return (pixels - 255 * np.array(mean, np.float32)) / (255 * np.array(std, np.float32))


def _open(file: Path, mode: str) -> Image.Image:
    try:
        with warnings.catch_warnings(), Image.open(file) as stored:
            warnings.simplefilter("ignore")  # Of odd metadata, and of transparent palettes.
            if getattr(stored, "n_frames", 1) > 1 and stored.format != "MPO":  # That is a photo.
                raise InputError(f"'{file}' holds several pictures. Save each in its own file.")
            image = ImageOps.exif_transpose(stored) or stored
            if image.mode == "F" or image.mode.startswith("I"):
                image = _eight_bits(np.asarray(image), file)
            return image.convert(mode)
    except Image.DecompressionBombError as error:
        raise InputError(f"'{file}' has too many pixels to be read safely. Shrink it.") from error
    except InputError:
        raise
    except (UnidentifiedImageError, OSError, SyntaxError, ValueError) as error:
        raise unreadable(file, "an image that can be read") from error


def _eight_bits(values: np.ndarray, file: Path) -> Image.Image:
    """Pillow would clip 16-bit values at 255."""
    if values.dtype.kind == "f" or values.min() < 0 or values.max() > 65535:
        raise InputError(f"'{file}' holds {values.dtype} values of unknown scale. Save an .npy.")
    return Image.fromarray(np.round(values / 257).astype(np.uint8))


def _fitted(image: Image.Image, layout: Layout, how: Preprocessing) -> Image.Image:
    """On a dynamic axis an image keeps its size, unless a way to fit it is named."""
    height, width = layout.optimal if how.fit else layout.fixed
    size, smooth = (width or image.width, height or image.height), Image.Resampling.BILINEAR
    if how.fit == "crop":
        return ImageOps.fit(image, size, smooth)
    if how.fit == "letterbox":
        return ImageOps.pad(image, size, smooth, (_BARS,) * len(image.getbands()))
    return image.resize(size, smooth)


def _pixels(image: Image.Image, how: Preprocessing) -> np.ndarray:
    array = np.atleast_3d(np.asarray(image))
    return array[..., [2, 1, 0, 3][: array.shape[2]]] if how.bgr and array.shape[2] > 1 else array
