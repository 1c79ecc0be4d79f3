"""Decodes image files, and prepares pictures for a model's input."""

import contextlib
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from trtsmith.core.arrays import conform, is_float
from trtsmith.core.files import InMemory, Readable, head, unreadable
from trtsmith.core.shapes import Profile, admits, any_size
from trtsmith.errors import InputError
from trtsmith.formats.options.groups import Preprocessing
from trtsmith.formats.processor import Processor
from trtsmith.formats.records import Steps
from trtsmith.tasks.data.layout import Layout
from trtsmith.tasks.data.limits import MAX_PIXELS, MAX_SIDE
from trtsmith.tasks.steps.delegating import own_processor, refuse_image_options
from trtsmith.tasks.steps.images import as_frame, fitted, in_channel_order, normalised
from trtsmith.tasks.steps.placement import Placement, Span, distortion, place

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_WIDE_COLOUR = ("PNG", "TIFF")
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)
_HEIF = re.compile(rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1(?!.*avif))", re.DOTALL)
_PILLOWS_WARNINGS = ("ignore", None, Warning, re.compile(r"PIL\."), 0)

Prepared = tuple[np.ndarray, Placement | None]


class Unsuited(InputError):
    """A picture that this model cannot take, though it takes others."""


class Preparer:
    """Gives pictures the size, the channels and the scale of a model's input."""

    def __init__(
        self,
        layout: Layout,
        how: Preprocessing,
        steps: Steps | None,
        profiles: Sequence[Profile],
        note: Callable[[str], None],
        processor: Processor | None = None,
    ) -> None:
        self._library = _delegate(processor, how) if processor else None
        self._must_equal = bool(processor and processor.equals_its_processor)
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
        if self._library:
            return self._by_the_library(values)
        if self._must_equal and self._how.fit == "aspect":
            self._require_in_range(values.shape[:2])
        if not self._with_frames:
            if (
                max(canvas := place(values.shape[:2], self.layout.sides, self._how).canvas)
                > MAX_SIDE
            ):
                raise InputError(
                    f"A picture of {values.shape[:2]} pixels would become {canvas}, and a side may "
                    f"have {MAX_SIDE:,}. Crop it."
                )
            pixels, placement = fitted(
                values, self.layout.sides, self._how, white, self._must_equal
            )
            if not (white or is_float(values.dtype)):
                pixels = pixels.round()
            if warning := distortion(placement, self.layout.sides, self._how):
                self.note(warning)
            return self._scaled(in_channel_order(pixels, self._how), white), placement
        pixels = conform(self.layout.spec, self._scaled(values, white))
        if pixels.shape[:2] == self.layout.optimal:
            return pixels, None
        return as_frame(pixels, self._with_frames, self._profiles)

    def _by_the_library(self, values: np.ndarray) -> Prepared:
        """The placement holds only for a processor that stretches, as one that is decoded does."""
        assert self._library is not None
        if values.dtype != np.uint8:
            raise Unsuited("The model's own image processor takes 8 bits. Convert the picture.")
        try:
            ready = self._library(
                Image.fromarray(values.squeeze(2) if self.channels == 1 else values)
            )
        except (ArithmeticError, RuntimeError, ValueError) as error:
            raise Unsuited(f"The model's own image processor refuses it: {error}") from error
        sizes = zip(values.shape, ready.shape[1:], strict=False)
        return np.moveaxis(ready, 0, 2), Placement(*(Span(old, new, 0, new) for old, new in sizes))

    def _require_in_range(self, size: Sequence[int]) -> None:
        sides = self._with_frames.sides if self._with_frames else self.layout.sides
        if any(span.scaled != span.canvas for span in place(size, sides, self._how)):
            raise Unsuited(
                f"A picture of {size} pixels is too narrow for the model's range, and its own "
                "processor would not pad it. Crop it, or build with a wider --shape."
            )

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


def _delegate(processor: Processor, how: Preprocessing) -> Callable[[Any], np.ndarray] | None:
    """Return the model's own processor, where the options for images cannot do as it does."""
    if processor.picture_fault and not processor.image_processor:
        raise InputError(
            "The data holds pictures, and trtsmith cannot prepare them as this model's own "
            f"processor does: a trial gave {processor.picture_fault}. Run that processor yourself, "
            "and give --data an .npz. Or build with your own --fit."
        )
    if not processor.image_processor or how.fit:
        return None
    refuse_image_options(how)
    return own_processor(processor.image_processor)


def decode(file: Readable, channels: int) -> tuple[np.ndarray, int]:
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
