"""Prepares decoded pictures for a model's input: on its GPU if it has one, and else here."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from trtsmith.core.arrays import conform, is_float
from trtsmith.core.shapes import Profile, admits, any_size
from trtsmith.errors import InputError
from trtsmith.formats.options.groups import Preprocessing
from trtsmith.formats.processor import Processor
from trtsmith.formats.records import Steps
from trtsmith.tasks.data.images import MODES
from trtsmith.tasks.data.layout import Layout
from trtsmith.tasks.data.limits import MAX_SIDE
from trtsmith.tasks.data.reading import Reading
from trtsmith.tasks.gpu.fitting import Fitted, Fitter
from trtsmith.tasks.gpu.planes import Planes, of_pixels
from trtsmith.tasks.steps.delegating import own_processor, refuse_image_options
from trtsmith.tasks.steps.images import (
    in_a_frame,
    in_channel_order,
    laid,
    normalised,
    padding_colour,
)
from trtsmith.tasks.steps.placement import Placement, Span, distortion, in_floats, place

MOST_ON_GPU = 1 << 25  # Pixels. A larger picture is scaled on the CPU.

Prepared = tuple[np.ndarray | Fitted, Placement | None]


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
        reading: Reading,
    ) -> None:
        processor = reading.processor
        self._library = _delegate(processor, how) if processor else None
        self._must_equal = bool(processor and processor.equals_its_processor)
        self.channels, name = layout.channels or 3, layout.spec.name
        if self.channels not in MODES:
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
        self._fitting = self._with_frames.preprocessing if self._with_frames else how
        self._placed = functools.lru_cache(4096)(self._place)
        # INT8 may hold a picture's levels, and not all that there are.
        self.card = None if self._library or layout.spec.dtype in ("int8", "bool") else reading.card

    def image(self, values: np.ndarray, white: int = 255, is_frame: bool = False) -> Prepared:
        """Prepare what `decode` gave, or a frame in the model's channels."""
        if self._library:
            return self._by_the_library(values)
        if self.card and values.dtype == np.uint8 and values[..., 0].size <= MOST_ON_GPU:
            return self.planes(of_pixels(self.card, values), is_frame)
        placement = self._placed(values.shape[:2], is_frame)
        if self._with_frames:
            pixels = conform(self.layout.spec, self._scaled(values, white))
            return laid(pixels, placement, self._fitting) if placement else pixels, placement
        assert placement is not None
        pixels = laid(values, placement, self._how, white)
        if not (white or is_float(values.dtype)):
            pixels = pixels.round()
        return self._scaled(in_channel_order(pixels, self._how), white), placement

    def frame(self, rgb: np.ndarray) -> Prepared:
        if self.channels != 3:
            rgb = np.atleast_3d(np.asarray(Image.fromarray(rgb).convert(MODES[self.channels])))
        return self.image(rgb, is_frame=True)

    def planes(self, planes: Planes, is_frame: bool = False) -> Prepared:
        """Leave all work on the pixels to the GPU."""
        placement = self._placed(planes.size, is_frame)
        return self._fitter.fitted(planes, placement or Placement.whole(planes.size)), placement

    @functools.cached_property
    def _fitter(self) -> Fitter:
        assert self.card is not None
        how, order = self._fitting, np.arange(self.channels)
        ramp = np.arange(256, dtype=np.uint8)[:, None].repeat(self.channels, 1)
        return Fitter(
            self.card,
            how.resampling,
            self.layout.channels_last,
            (order if self._with_frames else in_channel_order(order, how)).tolist(),
            padding_colour(how, self.channels).astype(int).tolist(),
            conform(self.layout.spec, self._scaled(ramp, 255)).T,
        )

    def _place(self, size: tuple[int, int], is_frame: bool) -> Placement | None:
        """Return None where a graph that takes frames gets the picture as it is."""
        sides, how = self.layout.sides, self._how
        if self._with_frames and is_frame:  # They are many of one size, so it is worth compiling.
            ranges = (profile[self.layout.spec.name][1:3] for profile in self._profiles)
            if any(admits({"": axes}, {"": size}) for axes in ranges):
                return None
        if self._must_equal and how.fit == "aspect":
            self._require_in_range(size)
        if self._with_frames:
            is_optimal = size == self.layout.optimal
            return None if is_optimal else in_a_frame(size, self._with_frames, self._profiles)
        if max((placement := place(size, sides, how)).canvas) > MAX_SIDE:
            raise InputError(
                f"A picture of {size} pixels would become {placement.canvas}, and a side may "
                f"have {MAX_SIDE:,}. Crop it."
            )
        placement = in_floats(placement, sides, how) if self._must_equal else placement
        if warning := distortion(placement, sides, how):
            self.note(warning)
        return placement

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
