"""Image files as batches."""

import itertools
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from trtsmith.core.arrays import is_float
from trtsmith.core.files import unreadable
from trtsmith.data.layout import Layout
from trtsmith.errors import InputError
from trtsmith.spec.groups import Preprocessing
from trtsmith.steps.images import fitted, in_channel_order, normalised
from trtsmith.steps.placement import distortion

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def read_images(
    files: Sequence[Path], layout: Layout, how: Preprocessing, note: Callable[[str], None]
) -> Iterator[tuple[np.ndarray, list[Path]]]:
    """Yield batches of neighbours that have one size, up to the optimal batch."""
    channels = layout.channels or 3
    if channels not in _MODES:
        raise InputError(
            f"Input {layout.spec.name!r} takes {channels} channels, and images have 1, 3 or 4. "
            "Save its inputs in an .npz."
        )
    takes_floats = is_float(np.dtype(layout.spec.dtype))
    if (how.mean or how.std) and not takes_floats:
        raise InputError(f"Input {layout.spec.name!r} takes whole pixels. Drop --mean and --std.")

    def read(file: Path) -> np.ndarray:
        image, white = _decode(file, _MODES[channels], note)
        narrow = isinstance(image, Image.Image)
        values = np.atleast_3d(image) if narrow else _with_channels(image, channels, white)
        pixels, placement = fitted(values, layout.sides, how, white)
        if not (white or is_float(values.dtype)):
            pixels = pixels.round()
        if warning := distortion(placement, layout.sides, how):
            note(warning)
        pixels = in_channel_order(pixels, how)
        if not white:
            note("Signed, 32-bit and float images have no white, so their values are not scaled.")
        elif white > 255 and takes_floats:
            note(f"Images of more than 8 bits are scaled so that {white} is white.")
        elif white > 255 and np.dtype(layout.spec.dtype).itemsize == 1:
            note(f"Input {layout.spec.name!r} has 8 bits, so images' {white} is scaled to 255.")
            pixels = pixels * (255 / white)
        if takes_floats:
            unit = white / how.white if white else 1
            return normalised(pixels, how.mean or (0.0,), how.std or (1.0,), unit)
        return pixels.round() if white else pixels

    for _, alike in itertools.groupby(((read(f), f) for f in files), lambda pair: pair[0].shape):
        while group := list(itertools.islice(alike, layout.batch)):
            yield layout.arranged(np.stack([a for a, _ in group])), [file for _, file in group]


def _with_channels(values: np.ndarray, channels: int, white: int) -> np.ndarray:
    """Give wide values the model's channels."""
    if values.shape[2] == channels:
        return values
    colour = np.broadcast_to(values[..., :3], (*values.shape[:2], 3))
    if channels == 1:
        return colour @ _LUMA
    return np.dstack([colour, np.full_like(colour, white)])[..., :channels]


def _decode(file: Path, mode: str, note: Callable[[str], None]) -> tuple[Any, int]:
    """Return an 8-bit image or an array of wider values, and its white, or 0 if it has none."""
    try:
        with warnings.catch_warnings(), Image.open(file) as stored:
            warnings.simplefilter("ignore")  # Of odd metadata, and of transparent palettes.
            if getattr(stored, "n_frames", 1) > 1 and stored.format != "MPO":  # That is a photo.
                raise InputError(f"'{file}' holds several pictures. Save each in its own file.")
            tile: Any = stored.tile[0] if stored.tile else ("", 0, 0, "")
            codec, _, _, coding = tile
            largest = coding[1] if codec.startswith("ppm") and stored.mode != "1" else 0
            image = ImageOps.exif_transpose(stored)
            if re.search(r"RGB[AX]?;16[BLN]", str(coding)):
                return np.asarray(image, np.uint16) << 8 | _low_bytes(file), 65535
            if image.mode != "F" and not image.mode.startswith("I"):
                if largest > 255 or re.search(r";16[BLN]", str(coding)):
                    note(f"Only 8 bits can be read of wide {stored.mode} {stored.format} images.")
                return image.convert(mode), 255
            values = np.atleast_3d(np.asarray(image))
            if largest:  # Pillow has stretched them to 16 bits.
                return np.round(values * (largest / 65535)), largest
            if re.search(r"I;32[BLN]?'", str(coding)):  # Pillow takes them for signed.
                values = values.view(np.uint32)
            unbounded = image.mode == "F" or (image.mode, stored.format) == ("I", "TIFF")
            return values, 0 if unbounded else 65535
    except Image.DecompressionBombError as error:
        raise InputError(f"'{file}' has too many pixels to be read safely. Shrink it.") from error
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError) as error:
        raise unreadable(file, "an image that can be read") from error


def _low_bytes(file: Path) -> np.ndarray:
    """Decode 16-bit colour in the other byte order, as Pillow keeps only each value's high byte."""

    def swapped(coding: Any) -> Any:
        if isinstance(coding, str):
            return coding[:-1] + _OTHER_BYTE[coding[-1]]
        return (swapped(coding[0]), *coding[1:])

    with Image.open(file) as stored:
        stored.tile = [tile._replace(args=swapped(tile.args)) for tile in stored.tile]
        return np.asarray(ImageOps.exif_transpose(stored))
