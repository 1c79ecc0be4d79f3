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
from trtsmith.spec.groups import Preprocessing
from trtsmith.steps.images import fitted, normalised, pixels_of

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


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
    sizes, mode = layout.optimal if how.fit else layout.fixed, _MODES[channels]
    pictures = ((pixels_of(fitted(_open(f, mode), sizes, how), how), f) for f in files)
    for _, alike in itertools.groupby(pictures, lambda pair: pair[0].shape):
        while group := list(itertools.islice(alike, layout.batch)):
            pixels = np.stack([array for array, _ in group])
            if takes_floats:
                pixels = normalised(pixels, how.mean or (0.0,), how.std or (1.0,))
            yield layout.arranged(pixels), [file for _, file in group]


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
