"""Resize, one axis at a time, as a weighted sum of the pixels round each place.

It is for what TensorRT lacks: antialiasing, cropping, `axes`, and keeping the aspect ratio.
"""

import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form
from trtsmith.graph.terms import FLOAT, INT64, Term, is_typed, operands
from trtsmith.passes.lowerings import lowering


@lowering("Resize", settings=(2,))  # The scales, since no float input can decide a shape.
def resize(node: ir.Node, add: Form) -> ir.Value | None:
    x, roi, scales, sizes = operands(node, add, 4)
    nearest = node.attributes.get_string("mode", "nearest") == "nearest"
    if not is_typed(node) or not (nearest or x.dtype.is_floating_point()):
        return None
    rank = x.rank
    axes = [axis % rank for axis in node.attributes.get_ints("axes", range(rank))]
    before = x.wide.sizes().take(axes).to(FLOAT)
    after, factors = _sizes_and_scales(node, before, scales, sizes)
    crops = node.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
    y, outside = x, []
    for index, axis in enumerate(axes):
        ends = [index, index + len(axes)] if crops else []
        if _is_kept(node, axis, index, ends):
            continue
        size, scale = before.take(index), factors.take(index)
        span = [roi.wide.take(end).to(FLOAT) for end in ends]
        places = _places(node, size, after.take(index), scale, span)
        if nearest:
            y = y.take(_rounded(node, places).clip(0, size - 1).to(INT64), axis)
        else:
            pixels, weights = _taps(node, places, size, scale)
            weights = weights.to(x.dtype).trailing(rank - 1 - axis)
            y = (y.take(pixels, axis) * weights).reduce("Sum", axis)
        if crops:
            outside.append(((places < 0) | (places > size - 1)).trailing(rank - 1 - axis))
    for beyond in outside:
        y = y.where(~beyond, node.attributes.get_float("extrapolation_value", 0.0))
    return y.value


def _sizes_and_scales(
    node: ir.Node, before: Term, scales: Term | None, sizes: Term | None
) -> tuple[Term, Term]:
    if sizes is None or sizes.value.shape == [0]:
        assert scales is not None
        return (before * scales).op("Floor").to(INT64), scales.wide
    factors = sizes.wide.to(FLOAT) / before
    policy = node.attributes.get_string("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return sizes.wide, factors
    factor = factors.reduce("Min" if policy == "not_larger" else "Max", 0)
    return (before * factor + 0.5).op("Floor").to(INT64), factor.op("Expand", before.sizes())


def _is_kept(node: ir.Node, axis: int, index: int, ends: list[int]) -> bool:
    """Tell whether an axis provably stays as it is."""
    x, roi, scales, sizes = (*node.inputs, None, None, None)[:4]
    if ends and ((span := constant(roi)) is None or span[ends].tolist() != [0, 1]):
        return False
    if (factors := constant(scales)) is not None and factors.size:
        return bool(factors[index] == 1)
    if not sizes or node.attributes.get_string("keep_aspect_ratio_policy", "stretch") != "stretch":
        return False
    assert x is not None and x.shape is not None
    result = node.outputs[0].shape
    return result is not None and not result.is_unknown_dim(axis) and result[axis] == x.shape[axis]


def _places(node: ir.Node, size: Term, count: Term, scale: Term, span: list[Term]) -> Term:
    """Return where each pixel of the result lies in the input."""
    mode = node.attributes.get_string("coordinate_transformation_mode", "half_pixel")
    numbers, length = count.count().to(FLOAT), count.to(FLOAT)
    if mode == "asymmetric":
        return numbers / scale
    if mode == "align_corners":
        return numbers * (size - 1) / (length - 1).at_least(1)
    if span:
        along = numbers * (span[1] - span[0]) * (size - 1) / (length - 1).at_least(1)
        return (span[0] * (size - 1) + along).where(
            length > 1, (span[0] + span[1]) * (size - 1) / 2
        )
    places = (numbers + 0.5) / scale - 0.5
    if mode == "half_pixel_symmetric":
        return places + size / 2 * (1 - length / (scale * size))
    return places.where(length > 1, 0) if mode == "pytorch_half_pixel" else places


def _rounded(node: ir.Node, places: Term) -> Term:
    mode = node.attributes.get_string("nearest_mode", "round_prefer_floor")
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(mode, 0)
    return (places + shift).op("Ceil" if mode in ("ceil", "round_prefer_floor") else "Floor")


def _taps(node: ir.Node, places: Term, size: Term, scale: Term) -> tuple[Term, Term]:
    """Return the pixels round each place, and their weights: taps by places."""
    cubic = node.attributes.get_string("mode") == "cubic"
    sharpness = scale.at_most(1) if node.attributes.get_int("antialias", 0) else scale.like(1)
    reach = ((1 + cubic) / sharpness).op("Ceil").to(INT64)
    pixels = places.op("Floor") + ((2 * reach).count() + 1 - reach).to(FLOAT).trailing(1)
    far = ((pixels - places) * sharpness).op("Abs")
    if cubic:
        a = node.attributes.get_float("cubic_coeff_a", -0.75)
        outer = (a * (((far - 5) * far + 8) * far - 4)).where(far < 2, 0)
        weights = (((a + 2) * far - (a + 3)) * far * far + 1).where(far <= 1, outer)
    else:
        weights = (1 - far).at_least(0)
    if node.attributes.get_int("exclude_outside", 0):
        weights = weights.where((pixels >= 0) & (pixels < size), 0)
    total = weights.reduce("Sum", 0)
    return pixels.clip(0, size - 1).to(INT64), weights / total.where(~total.equals(0), 1)
