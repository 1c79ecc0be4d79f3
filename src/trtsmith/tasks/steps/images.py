"""Prepares a decoded picture on the CPU: its size, the order of its channels, and its scale."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from trtsmith.core.shapes import Profile, Range
from trtsmith.errors import InputError
from trtsmith.formats.options.groups import Preprocessing
from trtsmith.formats.records import Steps
from trtsmith.tasks.steps import resampling
from trtsmith.tasks.steps.placement import Placement, Span, in_floats, place

_BARS = 114  # The grey that detectors are trained to see beside a letterboxed picture.
_LONGEST_SCALED = 1 << 18  # Of a side that would be longer, only what the crop keeps is scaled.


def fitted(
    pixels: np.ndarray,
    sides: Sequence[Range],
    how: Preprocessing,
    white: float = 255,
    as_library: bool = False,
) -> tuple[np.ndarray, Placement]:
    """Fit a picture of (height, width, channels) to a model whose sides have these ranges.

    One of 8 bits gets the very pixels that a graph with --frames makes. Any other becomes FP32.
    `as_library`, it may be a pixel shorter.
    """
    placement = place(pixels.shape[:2], sides, how)
    placement = in_floats(placement, sides, how) if as_library else placement
    return laid(pixels, placement, how, white), placement


def laid(
    pixels: np.ndarray, placement: Placement, how: Preprocessing, white: float = 255
) -> np.ndarray:
    """Scale a picture, and lay it on its canvas."""
    if placement == Placement.whole(pixels.shape[:2]):
        return pixels
    to, of = zip(*map(_overlap, placement), strict=True)
    kept = _resized(pixels, placement, of, how.resampling)
    canvas = np.empty((*placement.canvas, pixels.shape[2]), kept.dtype)
    canvas[...] = padding_colour(how, pixels.shape[2], white)
    canvas[to] = kept
    return canvas


def _overlap(span: Span) -> tuple[slice, slice]:
    """Return what the canvas and the scaled picture share, as seen from each."""
    start, end = max(span.start, 0), min(span.start + span.scaled, span.canvas)
    return slice(start, end), slice(start - span.start, end - span.start)


def padding_colour(how: Preprocessing, channels: int, white: float = 255) -> np.ndarray:
    """Return the colour beside a picture, red first: grey bars, or else the mean."""
    if how.fit == "letterbox":
        return np.full(channels, round(_BARS * white / 255))
    mean = np.resize(np.array(how.mean or (0.0,)) * white / how.white, channels)
    return in_channel_order(mean, how).round().clip(0, white)


def in_channel_order(pixels: np.ndarray, how: Preprocessing) -> np.ndarray:
    channels = pixels.shape[-1]
    return pixels[..., [2, 1, 0, 3][:channels]] if how.bgr and channels > 2 else pixels


def _resized(
    pixels: np.ndarray, placement: Placement, kept: Sequence[slice], method: str
) -> np.ndarray:
    """Scale a picture, and return these rows and columns of the result."""
    if method == "opencv":
        return _as_opencv(pixels, placement, kept)
    smooth = Image.Resampling[method.upper()]

    def along(image: Image.Image, axis: int) -> Image.Image:
        """Scale Pillow's axis 0 or 1. Its `box` is FP32, which may move a level by one."""
        span, part = placement[1 - axis], kept[1 - axis]
        size: Any = list(image.size)
        box: Any = [0, 0, *size]
        if span.scaled > _LONGEST_SCALED:
            size[axis] = part.stop - part.start
            box[axis::2] = (end * span.own / span.scaled for end in (part.start, part.stop))
            return image.resize(tuple(size), smooth, tuple(box))
        size[axis], box[axis::2] = span.scaled, (part.start, part.stop)
        return image.resize(tuple(size), smooth).crop(tuple(box))

    def filtered(array: np.ndarray) -> np.ndarray:
        # Columns first, as in the graph. Pillow's own order depends on its version.
        return np.asarray(along(along(Image.fromarray(array), 0), 1))

    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        return filtered(pixels)
    planes = np.moveaxis(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32), 2, 0)
    return np.dstack([filtered(plane) for plane in planes])


def _as_opencv(pixels: np.ndarray, placement: Placement, kept: Sequence[slice]) -> np.ndarray:
    rows, columns = (
        resampling.neighbours(span._replace(start=0), np.arange(part.start, part.stop))
        for span, part in zip(placement, kept, strict=True)
    )
    narrow = pixels.dtype == np.uint8
    dtype = np.int32 if narrow else np.float32
    across, down = (resampling.across, resampling.down) if narrow else (_blend, _blend)

    def blended(lines: np.ndarray) -> np.ndarray:
        left, right = (lines.take(places, 1).astype(dtype) for places in columns[:2])
        return across(left, right, columns.weight[:, None].astype(dtype))

    upper, lower = blended(pixels[rows.first]), blended(pixels[rows.second])
    result = down(upper, lower, rows.weight[:, None, None].astype(dtype))
    return result.astype(np.uint8) if narrow else result


def _blend(first: np.ndarray, second: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return first + (second - first) * (weight / resampling.UNIT)


def normalised(
    pixels: np.ndarray, mean: Sequence[float], std: Sequence[float], unit: float = 255
) -> np.ndarray:
    """Compute `(pixel / unit - mean) / std`, with the channels last."""
    if not {len(mean), len(std)} <= {1, pixels.shape[-1]}:
        raise InputError(
            f"The images have {pixels.shape[-1]} channels. Give --mean and --std one number each, "
            "or one for each channel."
        )
    # NumPy is several times faster on whole planes than along an axis of three.
    shift, scale = (
        (unit * np.array(x, np.float32)).reshape(-1, *[1] * (pixels.ndim - 1)) for x in (mean, std)
    )
    planes = np.moveaxis(pixels, -1, 0).astype(np.result_type(pixels, shift), order="C")
    planes -= shift
    planes /= scale
    return np.moveaxis(planes, 0, -1)


def standard_size(steps: Steps) -> tuple[int, int]:
    """Return the size of the frames that `in_a_frame` gives, or the usual one if they vary."""
    how, sides = steps.preprocessing, steps.sides
    if how.fit == "crop" and how.short_side:
        return how.short_side, how.short_side
    return sides[0].opt, sides[1].opt


def in_a_frame(own: Sequence[int], steps: Steps, profiles: Sequence[Profile]) -> Placement | None:
    """Place a picture of any size for a graph that takes frames, and has these ranges.

    It is fitted to a standard size, at which the graph gives the same answer, so that pictures
    of many sizes compile one shape. Where the ranges lack that size it stays as it is, or failing
    that gets their optimal size.
    """
    assert steps.picture is not None
    how, ranges = steps.preprocessing, [each[steps.picture.name][1:3] for each in profiles]

    def admitted(size: Sequence[int]) -> bool:
        return any(all(a.min <= n <= a.max for a, n in zip(r, size, strict=True)) for r in ranges)

    first = place(own, steps.sides, how)
    size = standard_size(steps) if how.fit == "crop" else first.canvas
    again = place(size, steps.sides, how)
    if admitted(size) and again.canvas == first.canvas and all(s.own == s.scaled for s in again):
        spans = zip(first, again, strict=True)
        return Placement(*(Span(a.own, a.scaled, a.start - b.start, b.own) for a, b in spans))
    return None if admitted(own) else place(own, [Range.fixed(a.opt) for a in ranges[0]], how)
