"""Decodes image files, and prepares pictures for a model's input."""

import contextlib
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from trtsmith.core.arrays import conform, is_float
from trtsmith.core.files import head, unreadable
from trtsmith.core.shapes import Profile, admits, any_size
from trtsmith.errors import InputError
from trtsmith.formats.options.groups import Preprocessing
from trtsmith.formats.records import Steps
from trtsmith.tasks.data.layout import Layout
from trtsmith.tasks.data.limits import MAX_PIXELS, MAX_SIDE
from trtsmith.tasks.steps.images import as_frame, fitted, in_channel_order, normalised
from trtsmith.tasks.steps.placement import Placement, distortion, place

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_WIDE_COLOUR = ("PNG", "TIFF")
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)
_HEIF = re.compile(rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1(?!.*avif))", re.DOTALL)
_PILLOWS_WARNINGS = ("ignore", None, Warning, re.compile(r"PIL\."), 0)

Prepared = tuple[np.ndarray, Placement | None]


class Preparer:
    """Gives pictures the size, the channels and the scale of a model's input."""

    def __init__(
        self,
        layout: Layout,
        how: Preprocessing,
        steps: Steps | None,
        profiles: Sequence[Profile],
        note: Callable[[str], None],
    ) -> None:
        self.channels, name = layout.channels or 3, layout.spec.name
        if self.channels not in _MODES:
            raise InputError(
                f"Input {name!r} takes {self.channels} channels, and images have 1, 3 or 4. "
                "Save its inputs in an .npz."
            )
        self._takes_floats = is_float(np.dtype(layout.spec.dtype))
        if (how.mean or how.std) and not self._takes_floats:
            raise InputError(f"Input {name!r} takes whole pixels. Drop --mean and --std.")
        self._with_frames = steps if steps and steps.frames else None
        if steps and not steps.frames and None in layout.optimal:  # An ONNX file has no ranges.
            built = Layout.of([layout.spec], steps.profiles, [4])
            layout = replace(layout, sides=built.sides)
        self.layout, self.note, self._how = layout, note, how
        self._profiles = profiles or [any_size([layout.spec])]

    def image(self, values: np.ndarray, white: int) -> Prepared:
        """Prepare what `decode` gave."""
        if not self._with_frames:
            if (
                max(canvas := place(values.shape[:2], self.layout.sides, self._how).canvas)
                > MAX_SIDE
            ):
                raise InputError(
                    f"A picture of {values.shape[:2]} pixels would become {canvas}, and a side may "
                    f"have {MAX_SIDE:,}. Crop it."
                )
            pixels, placement = fitted(values, self.layout.sides, self._how, white)
            if not (white or is_float(values.dtype)):
                pixels = pixels.round()
            if warning := distortion(placement, self.layout.sides, self._how):
                self.note(warning)
            return self._scaled(in_channel_order(pixels, self._how), white), placement
        pixels = conform(self.layout.spec, self._scaled(values, white))
        if pixels.shape[:2] == self.layout.optimal:
            return pixels, None
        return as_frame(pixels, self._with_frames, self._profiles)

    def frame(self, rgb: np.ndarray) -> Prepared:
        """Prepare a video's frame. They are many of one size, so that size is worth compiling."""
        if self.channels != 3:
            rgb = np.atleast_3d(np.asarray(Image.fromarray(rgb).convert(_MODES[self.channels])))
        ranges = (profile[self.layout.spec.name][1:] for profile in self._profiles)
        if self._with_frames and any(admits({"": axes}, {"": rgb.shape}) for axes in ranges):
            return rgb, None
        return self.image(rgb, 255)

    def _scaled(self, pixels: np.ndarray, white: int) -> np.ndarray:
        how, spec, note = self._how, self.layout.spec, self.note
        if not white:
            note("Signed, 32-bit and float images have no white, so their values are not scaled.")
        elif white > 255 and self._takes_floats:
            note(f"Images of more than 8 bits are scaled so that {white} is white.")
        elif white > 255 and np.dtype(spec.dtype).itemsize == 1:
            note(f"Input {spec.name!r} has 8 bits, so images' {white} is scaled to 255.")
            pixels = pixels * (255 / white)
        if self._takes_floats:
            unit = white / how.white if white else 1
            return normalised(pixels, how.mean or (0.0,), how.std or (1.0,), unit)
        return pixels.round() if white else pixels


def decode(file: Path, channels: int) -> tuple[np.ndarray, int]:
    """Return the values by height, width and channel, and their white, or 0 if they have none."""
    image, white = _decode(file, _MODES[channels])
    narrow = isinstance(image, Image.Image)
    return np.atleast_3d(image) if narrow else _with_channels(image, channels, white), white


def for_viewing(values: np.ndarray) -> Image.Image:
    """Make an RGB picture of any values. Wide ones are stretched from black to white."""
    if values.dtype != np.uint8:
        values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
        values = ((values - values.min()) * (255 / (np.ptp(values) or 1))).astype(np.uint8)
    return Image.fromarray(np.broadcast_to(values[..., :3], (*values.shape[:2], 3)))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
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


def _enable_heif(file: Path) -> None:
    try:
        import pillow_heif
    except ImportError as error:
        raise InputError(
            f"'{file}' is a HEIC photo, which needs a decoder: pip install 'trtsmith[heic]'"
        ) from error
    pillow_heif.register_heif_opener()


def _decode(file: Path, mode: str) -> tuple[Any, int]:
    """Return an 8-bit image or an array of wider values, and its white, or 0 if it has none."""
    if is_heif := _HEIF.match(head(file)):
        _enable_heif(file)
    try:
        # Given a name, Pillow maps the file, and scrambles a TIFF that is stored on its side.
        with _quietly(), file.open("rb") as content, Image.open(content) as stored:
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


def _wide_colour(file: Path, stored: Image.Image) -> np.ndarray:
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
