"""RoiAlign gathers the four pixels round each sample, and pools them.

Where the number of samples follows each box, their weights are summed for each row and column of
the image, and applied as two matrix products.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.graph.terms import INT64, Term, is_typed, operands
from trtsmith.passes.lowerings import lowering

_NEAR = 6  # Samples lie over half a pixel apart, so at most this many are tried for one pixel.


@dataclass(frozen=True)
class _Bins:
    """The bins of every box along one axis of the image."""

    starts: Term  # Boxes by bins.
    width: Term  # Boxes by 1.
    pixels: Term  # The image's size, as a float.


@lowering("RoiAlign")
def roi_align(node: ir.Node, add: Form) -> ir.Value | None:
    x, boxes, images = operands(node, add, 3)
    samples, mode = node.attributes.get_int("sampling_ratio", 0), node.attributes.get_string("mode")
    if not is_typed(node) or (samples <= 0 and mode == "max"):
        return None
    rows, columns = (_bins(node, x.wide, boxes.wide, axis) for axis in (2, 3))
    if samples <= 0:
        return _by_products(x, images, rows, columns).value
    return _by_gathering(x, images, rows, columns, samples, mode == "max").value


def _bins(node: ir.Node, x: Term, boxes: Term, axis: int) -> _Bins:
    count = node.attributes.get_int("output_height" if axis == 2 else "output_width", 1)
    shifted = node.attributes.get_string("coordinate_transformation_mode") != "output_half_pixel"
    scaled = boxes * node.attributes.get_float("spatial_scale", 1.0) - 0.5 * shifted
    start = scaled.take([3 - axis], 1)
    length = scaled.take([5 - axis], 1) - start
    width = (length if shifted else length.at_least(1)) / count
    return _Bins(start + width * np.arange(count), width, x.size(axis).to(boxes.dtype))


def _neighbours(bins: _Bins, samples: int) -> list[tuple[Term, Term]]:
    """Return the pixel before and after each sample, and its weight: boxes by bins by samples."""
    places = bins.starts.trailing(1) + bins.width.trailing(1) * (np.arange(samples) + 0.5) / samples
    inside = (places >= -1) & (places <= bins.pixels)
    places = places.where(inside, 0).clip(0, bins.pixels - 1)
    before = places.op("Floor")
    after, share = (before + 1).at_most(bins.pixels - 1), places - before
    return [(before.to(INT64), (1 - share).where(inside, 0)), (after.to(INT64), share)]


def _by_gathering(
    x: Term, images: Term, rows: _Bins, columns: _Bins, samples: int, largest: bool
) -> Term:
    height, width = x.size(2), x.size(3)
    table = x.transpose(0, 2, 3, 1).reshape(x.size(0) * height * width, x.size(1))
    corners = []  # Each is boxes, rows, samples, columns, samples, channels.
    pairs = itertools.product(_neighbours(rows, samples), _neighbours(columns, samples))
    for (row, down), (column, across) in pairs:
        places = (images.trailing(4) * height + row.trailing(2)) * width + column.unsqueeze(1, 2)
        weights = down.trailing(2) * across.unsqueeze(1, 2)
        corners.append(table.take(places) * weights.trailing(1))
    if largest:  # ONNX takes the largest of the weighted pixels, and not of their sums.
        pooled = corners[0].op("Max", *corners[1:]).reduce("Max", 2, 4)
    else:
        pooled = sum(corners[1:], corners[0]).reduce("Mean", 2, 4)
    return pooled.transpose(0, 3, 1, 2)


def _weights(bins: _Bins) -> Term:
    """Return each pixel's weight in each bin: boxes by bins by pixels."""
    starts, width = bins.starts.trailing(2), bins.width.trailing(2)
    count = width.op("Ceil")
    step = (width / count.at_least(1)).at_least(0.5)
    pixels = bins.pixels.to(INT64).count().to(step.dtype).trailing(1)
    nearest = ((pixels - 1 - starts) / step - 0.5).op("Floor").clip(0, count - 1)
    numbers = nearest + np.arange(_NEAR)
    places = starts + (numbers + 0.5) * width / count.at_least(1)  # In the operator's own order.
    counted = (numbers >= 0) & (numbers < count) & (places >= -1) & (places <= bins.pixels)
    weights = (1 - (places.clip(0, bins.pixels - 1) - pixels).op("Abs")).at_least(0)
    return (weights.where(counted, 0) / count.at_least(1)).reduce("Sum", 3)


def _by_products(x: Term, images: Term, rows: _Bins, columns: _Bins) -> Term:
    down, across = (Term(x.add, _weights(bins).value) for bins in (rows, columns))
    boxes, bins, lines = down.size(0), down.size(1), x.size(0) * x.size(2)
    own = images.trailing(3).equals(x.size(0).count().trailing(1))
    down = down.unsqueeze(2).where(own, 0).reshape(boxes * bins, lines)
    table = x.transpose(0, 2, 1, 3).reshape(lines, x.size(1) * x.size(3))
    strips = (down @ table).reshape(boxes, bins * x.size(1), x.size(3))
    pooled = (strips @ across.transpose(0, 2, 1)).reshape(boxes, bins, x.size(1), across.size(1))
    return pooled.transpose(0, 2, 1, 3)
