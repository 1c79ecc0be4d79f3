"""Makes a model's input from UINT8 NHWC frames: in a graph, and in NumPy for reference."""

from typing import Any

import numpy as np
import onnx_ir as ir

from trtsmith.core.arrays import is_float
from trtsmith.formats.options.groups import Preprocessing
from trtsmith.formats.records import Steps
from trtsmith.graph.terms import FLOAT, INT32, Term, constant_term
from trtsmith.tasks.steps import resampling
from trtsmith.tasks.steps.images import fitted, in_channel_order, normalised, padding_colour
from trtsmith.tasks.steps.placement import Placement, Span
from trtsmith.tasks.steps.whole_numbers import Whole, count_to, is_known


def reference(frames: np.ndarray, steps: Steps, dtype: str) -> np.ndarray:
    assert steps.picture is not None
    how = steps.preprocessing
    pixels = in_channel_order(np.stack([fitted(f, steps.sides, how)[0] for f in frames]), how)
    return as_input(pixels, how, steps.picture.channels_last, dtype)


def as_input(pixels: np.ndarray, how: Preprocessing, channels_last: bool, dtype: str) -> np.ndarray:
    """Give NHWC pixels the model's scale, order of axes and type."""
    if is_float(np.dtype(dtype)):
        pixels = normalised(pixels, how.mean or (0.0,), how.std or (1.0,), 255 / how.white)
    pixels = pixels if channels_last else pixels.transpose(0, 3, 1, 2)
    return np.ascontiguousarray(pixels, dtype)


def graph(frames: Term, placement: Placement, steps: Steps, dtype: ir.DataType) -> Term:
    assert steps.picture is not None and frames.value.shape is not None
    how, channels = steps.preprocessing, int(frames.value.shape[3])  # type: ignore[arg-type]
    pixels = frames.to(FLOAT)  # TensorRT lets only a Cast read UINT8.
    if how.resampling == "opencv":
        pixels = _as_opencv(pixels, placement)
    elif not all(map(_is_untouched, placement)):
        pixels = _as_pillow(pixels, placement, how.resampling == "bicubic")
    for span, trailing in zip(placement, (2, 1), strict=True):
        covered = resampling.inside(span, count_to(span.canvas))
        if how.fit in ("letterbox", "aspect") and not (is_known(covered) and covered.all()):
            inside = _term(frames, covered).trailing(trailing) > 0
            pixels = pixels.where(inside, padding_colour(how, channels))
    if how.bgr and channels > 2:
        pixels = pixels.take(in_channel_order(np.arange(channels), how), 3)
    return as_input_in_graph(pixels, how, steps.picture.channels_last, dtype)


def as_input_in_graph(
    pixels: Term, how: Preprocessing, channels_last: bool, dtype: ir.DataType
) -> Term:
    if dtype.is_floating_point():
        unit = 255 / how.white
        mean, std = (unit * np.array(x, np.float32) for x in (how.mean or 0, how.std or 1))
        pixels = (pixels - mean) / std
    return (pixels if channels_last else pixels.transpose(0, 3, 1, 2)).to(dtype)


def _term(beside: Term, value: Whole) -> Term:
    return constant_term(beside.add, value) if is_known(value) else value


def _is_untouched(span: Span) -> bool:
    return is_known(*span) and span == (span.own, span.own, 0, span.own)


def _as_opencv(pixels: Term, placement: Placement) -> Term:
    rows, columns = (resampling.neighbours(span, count_to(span.canvas)) for span in placement)
    if is_known(rows.weight, columns.weight) and not (rows.weight.any() or columns.weight.any()):
        return pixels.take(rows.first, 1).take(columns.first, 2)  # As from 1920 to 640.
    downwards = _term(pixels, rows.weight).to(INT32).trailing(2)
    sideways = _term(pixels, columns.weight).to(INT32).trailing(1)

    def blended(lines: Term) -> Term:
        left, right = (lines.take(places, 2).to(INT32) for places in columns[:2])
        return resampling.across(left, right, sideways)

    upper, lower = (blended(pixels.take(places, 1)) for places in rows[:2])
    return resampling.down(upper, lower, downwards).to(FLOAT)


def _as_pillow(pixels: Term, placement: Placement, cubic: bool) -> Term:
    """Filter the columns, and then the rows. Each pass ends on whole levels."""
    planes, unit = pixels.transpose(0, 3, 1, 2), resampling.UNIT
    for span, is_rows in ((placement.columns, False), (placement.rows, True)):
        if not _is_untouched(span):
            digits = (_term(pixels, each).to(FLOAT) for each in _matrices(span, cubic, is_rows))
            high, low = (each @ planes if is_rows else planes @ each for each in digits)
            total = high + (low * (1 / unit)).op("Floor")
            planes = (total * (1 / unit) + 0.5).op("Floor").clip(0, 255)
    return planes.transpose(0, 2, 3, 1)


def _matrices(span: Span, cubic: bool, is_rows: bool) -> tuple[Any, Any]:
    def column(vector: Whole) -> Whole:
        return vector[:, None] if is_known(vector) else vector.trailing(1)

    pixels, places = count_to(span.own), count_to(span.canvas)
    pixels, places = (pixels, column(places)) if is_rows else (column(pixels), places)
    shape = resampling.filter_shape(span, pixels, places, cubic)
    total = shape.sum(int(is_rows)) if is_known(shape) else shape.reduce("Sum", int(is_rows))
    digits = resampling.filter_weights(shape, column(total) if is_rows else total)
    return tuple(d.astype(np.float32) if is_known(d) else d for d in digits)
