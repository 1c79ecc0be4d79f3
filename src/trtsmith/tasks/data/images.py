"""Decodes image files."""

import contextlib
import math
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from trtsmith.core.files import InMemory, Readable, head, unreadable
from trtsmith.errors import InputError
from trtsmith.tasks.data.limits import MAX_PIXELS, MAX_SIDE

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_WIDE_COLOUR = ("PNG", "TIFF")
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)
_HEIF = re.compile(rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1(?!.*avif))", re.DOTALL)
_PILLOWS_WARNINGS = ("ignore", None, Warning, re.compile(r"PIL\."), 0)


def decode(file: Readable, channels: int) -> tuple[np.ndarray, int]:
    """Return the values by height, width and channel, and their white, or 0 if they have none."""
    image, white = _decode(file, MODES[channels])
    narrow = isinstance(image, Image.Image)
    return np.atleast_3d(image) if narrow else _with_channels(image, channels, white), white


def for_viewing(values: np.ndarray) -> Image.Image:
    """Make an RGB picture of any values. Wide ones are stretched from black to white."""
    if values.dtype != np.uint8:
        values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
        values = ((values - values.min()) * (255 / (np.ptp(values) or 1))).astype(np.uint8)
    return Image.fromarray(np.broadcast_to(values[..., :3], (*values.shape[:2], 3)))


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide Pillow's warnings, as of odd metadata. `catch_warnings` is not safe on threads."""
    filters: Any = warnings.filters
    filters.insert(0, _PILLOWS_WARNINGS)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(_PILLOWS_WARNINGS)


def _with_channels(values: np.ndarray, channels: int, white: int) -> np.ndarray:
    """Give wide values the model's channels."""
    if values.shape[2] == channels:
        return values
    colour = np.broadcast_to(values[..., :3], (*values.shape[:2], 3))
    if channels == 1:
        return colour @ _LUMA
    return np.dstack([colour, np.full_like(colour, white)])[..., :channels]


def _enable_heif(file: Readable) -> None:
    try:
        import pillow_heif
    except ImportError as error:
        raise InputError(
            f"'{file}' is a HEIC photo, which needs a decoder: pip install 'trtsmith[heic]'"
        ) from error
    pillow_heif.register_heif_opener()


def _decode(file: Readable, mode: str) -> tuple[Any, int]:
    """Return an 8-bit image or an array of wider values, and its white, or 0 if it has none."""
    if isinstance(file, InMemory) and not isinstance(file.content, bytes):
        return _in_hand(file, mode)
    if is_heif := _HEIF.match(head(file)):
        _enable_heif(file)
    try:
        # Given a name, Pillow maps the file, and scrambles a TIFF that is stored on its side.
        with quietly(), file.open("rb") as content, Image.open(content) as stored:
            if max(stored.size) > MAX_SIDE or math.prod(stored.size) > MAX_PIXELS:
                raise Image.DecompressionBombError
            # A photo may bring others along, such as a preview or a depth map.
            if getattr(stored, "n_frames", 1) > 1 and stored.format not in ("MPO", "HEIF"):
                raise InputError(f"'{file}' holds several pictures. Save each in its own file.")
            tile: Any = stored.tile[0] if stored.tile else ("", 0, 0, "")
            codec, _, _, coding = tile
            largest = coding[1] if codec.startswith("ppm") and stored.mode != "1" else 0
            if stored.format in _WIDE_COLOUR and re.search(r"RGB[AX]?;16[BLN]", str(coding)):
                return _wide_colour(file, stored), 65535
            image = ImageOps.exif_transpose(stored)
            if image.mode != "F" and not image.mode.startswith("I"):
                if largest > 255 or re.search(r";16[BLN]", str(coding)):
                    raise InputError(
                        f"'{file}' has more than 8 bits, which cannot be read of a {stored.mode} "
                        f"{stored.format} image. Save it as a grey or RGB PNG or TIFF."
                    )
                return image.convert(mode), 255
            values = np.atleast_3d(np.asarray(image))
            if largest:  # Pillow has stretched them to 16 bits.
                return np.round(values * (largest / 65535)), largest
            if re.search(r"I;32[BLN]?'", str(coding)):  # Pillow takes them for signed.
                values = values.view(np.uint32)
            unbounded = image.mode == "F" or (image.mode, stored.format) == ("I", "TIFF")
            return values, 0 if unbounded else 65535
    except Image.DecompressionBombError as error:
        raise InputError(
            f"'{file}' has too many pixels: the limit is {MAX_PIXELS:,}, and {MAX_SIDE:,} a side. "
            "Shrink it."
        ) from error
    except InputError:
        raise
    except (EOFError, OSError, RuntimeError, SyntaxError, ValueError) as error:
        raise unreadable(file, f"{'a HEIC' if is_heif else 'an'} image that can be read") from error


def _in_hand(item: InMemory, mode: str) -> tuple[Any, int]:
    """Do as `_decode` does, for a PIL image or an array."""
    picture = item.content
    if isinstance(picture, Image.Image):
        try:
            picture = ImageOps.exif_transpose(picture)
        except (OSError, ValueError) as error:
            raise InputError(f"'{item}' cannot be read: {error}. Open it again.") from error
        if picture.mode == "F" or picture.mode.startswith("I"):
            return np.atleast_3d(np.asarray(picture)), 65535 if ";16" in picture.mode else 0
    elif (
        picture.dtype != np.uint8
        or picture.shape[2:] not in ((), (1,), (3,), (4,))
        or picture.ndim < 2
    ):
        raise InputError(
            f"'{item}' has {picture.dtype} of shape {picture.shape}. Give UINT8 pixels by height, "
            "width and channel, red first."
        )
    elif picture.size:
        picture = Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture)
    if not np.prod(picture.size):
        raise InputError(f"'{item}' has no pixels. Remove it.")
    return picture.convert(mode), 255


def _wide_colour(file: Readable, stored: Image.Image) -> np.ndarray:
    """Decode 16-bit colour, of which Pillow keeps only each value's high byte."""
    import imagecodecs  # It is slow to load.

    planes, orientation = [], stored.getexif().get(ExifTags.Base.Orientation, 1)
    read = imagecodecs.png_decode if stored.format == "PNG" else imagecodecs.tiff_decode
    values = read(file.read_bytes())
    if stored.getexif().get(ExifTags.Base.PlanarConfiguration) == 2:  # One colour after the other.
        values = np.moveaxis(values, 0, 2)
    for channel in range(len(stored.getbands())):
        plane = Image.fromarray(values[..., channel])
        plane.getexif()[ExifTags.Base.Orientation] = orientation
        planes.append(np.asarray(ImageOps.exif_transpose(plane)))
    return np.dstack(planes)
