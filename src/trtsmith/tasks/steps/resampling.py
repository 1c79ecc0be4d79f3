"""The weights with which OpenCV and Pillow resize, in whole numbers.

With no float in them, a graph makes the same pixels in every precision and on every GPU.
"""

from typing import NamedTuple

import numpy as np

from trtsmith.tasks.steps.placement import Span
from trtsmith.tasks.steps.whole_numbers import Whole, clipped, either, exceeds, least, most, rounded

UNIT = 2048  # OpenCV's weights sum to this, and Pillow's to its square.


class Neighbours(NamedTuple):
    """For each pixel of the canvas: the picture's two pixels around it, and the second's weight."""

    first: Whole
    second: Whole
    weight: Whole


def inside(span: Span, places: Whole) -> Whole:
    """Return 1 at the places of the canvas that the picture covers, and else 0."""
    return exceeds(places + 1, span.start) * exceeds(span.start + span.scaled, places)


def _centres(span: Span, places: Whole) -> Whole:
    """Return where these places lie in the picture, in units of 1 / (2 * scaled) of its pixels."""
    return (2 * clipped(places - span.start, 0, span.scaled - 1) + 1) * span.own


def neighbours(span: Span, places: Whole) -> Neighbours:
    """Weigh as OpenCV's linear resize does, which reads two pixels however much it shrinks."""
    position, pixel = most(_centres(span, places) - span.scaled, 0), 2 * span.scaled
    first = position // pixel
    weight = rounded((position - first * pixel) * UNIT, pixel)
    return Neighbours(first, least(first + 1, span.own - 1), weight)


def across(first: Whole, second: Whole, weight: Whole) -> Whole:
    """Blend two columns. OpenCV keeps 7 bits below the level here."""
    return (first * (UNIT - weight) + second * weight) // 16


def down(first: Whole, second: Whole, weight: Whole) -> Whole:
    """Blend two rows that were blended `across`, and round to whole levels."""
    return (first * (UNIT - weight) // 65536 + second * weight // 65536 + 2) // 4


def filter_shape(span: Span, pixels: Whole, places: Whole, cubic: bool) -> Whole:
    """Weigh the picture's pixels for each place as Pillow does, more widely when it shrinks."""
    offset, reach = (2 * pixels + 1) * span.scaled - _centres(span, places), 2 * most(*span[:2])
    distance = least(most(offset, 0 - offset), 2 * reach)
    if not cubic:
        return most(reach - distance, 0)
    near = (3 * distance - 5 * reach) * distance * distance + 2 * reach * reach * reach
    far = (reach - distance) * (2 * reach - distance) * (2 * reach - distance)
    return either(exceeds(distance, reach), far, near)


def filter_weights(shape: Whole, total: Whole) -> tuple[Whole, Whole]:
    """Scale a filter to sum to UNIT squared. Return the high and the low digit to that base.

    Each digit is exact in TF32, and its sum over a picture in FP32.
    """

    def scaled(part: Whole) -> Whole:  # In two steps, as one would overflow.
        high = part * UNIT // total
        return high * UNIT + (2 * (part * UNIT - high * total) * UNIT + total) // (2 * total)

    weights = scaled(most(shape, 0)) - scaled(most(0 - shape, 0))
    high = (weights + UNIT * UNIT) // UNIT - UNIT
    return high, weights - high * UNIT


def band(span: Span, places: np.ndarray, cubic: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return for each place the first pixel that Pillow weighs, and the weights from there on."""
    places = (places - span.start).clip(0, span.scaled - 1)
    if span.own == span.scaled:
        return places, np.full((len(places), 1), UNIT * UNIT)
    scale = span.own / span.scaled
    centres, reach = (places + 0.5) * scale, max(scale, 1) * (1 + cubic)
    first = (centres - reach + 0.5).astype(int).clip(0)
    pixels = first[:, None] + np.arange(int(2 * reach) + 1)
    x = abs((pixels - centres[:, None] + 0.5) * (1 / max(scale, 1)))
    if cubic:
        shape = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)
    else:
        shape = 1 - x
    shape *= (x < 1 + cubic) & (pixels < span.own)
    weights = shape / shape.sum(1, keepdims=True) * UNIT * UNIT
    return first, (weights + np.copysign(0.5, weights)).astype(int)
