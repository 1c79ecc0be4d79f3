"""AffineGrid, DeformConv, RoiAlign and Resize."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from lowering import assert_same, evaluate, ints, one_node
from models import random
from scipy import ndimage

from trtsmith.graph.describe import constant


@settings(max_examples=10)
@given(st.integers(2, 3), st.booleans(), st.booleans(), st.data())
def test_affine_grid(rank, align, fixed, data):
    size = np.array([2, 3, *data.draw(ints(rank, 2, 5))], np.int64)
    inputs = {"theta": random(2, rank, rank + 1), "size": size}
    weights = ["size"] * fixed
    assert_same(
        *one_node("AffineGrid", inputs, weights, opset=20, dynamic=fixed, align_corners=int(align))
    )


def deform_conv(kernel, strides, dilations, pads, groups=(1, 1), extras=True, weights=("w", "b")):
    rank, sizes = len(kernel), np.array([6, 5, 5][: len(kernel)])
    spans = (np.array(kernel) - 1) * dilations + 1
    out, taps = (sizes + pads[:rank] + pads[rank:] - spans) // strides + 1, np.prod(kernel)
    inputs = {
        "x": random(2, 4, *sizes),
        "w": random(6, 4 // groups[0], *kernel, seed=1),
        "offset": random(2, groups[1] * taps * rank, *out, seed=2, scale=2),
        "b": random(6, seed=3) if extras else None,
        "mask": random(2, groups[1] * taps, *out, seed=4) if extras else None,
    }
    return one_node(
        "DeformConv", inputs, weights, opset=19, kernel_shape=kernel, strides=strides,
        dilations=dilations, pads=pads, group=groups[0], offset_group=groups[1],
    )  # fmt: skip


def deform_conv_by_loops(model, feeds):
    """ONNX's own evaluator takes only images, and not all of their attributes."""
    node = ir.from_proto(model).graph[0]
    x, w, offset, b, mask = (
        v and feeds.get(v.name, constant(v)) for v in (*node.inputs, None, None)[:5]
    )
    a, rank = {name: each.value for name, each in node.attributes.items()}, x.ndim - 2
    out, kernel, y = offset.shape[2:], w.shape[2:], np.zeros((2, len(w), *offset.shape[2:]))
    offset = offset.reshape(2, a["offset_group"], -1, rank, *out)
    for n, c, (k, tap) in itertools.product(range(2), range(4), enumerate(np.ndindex(*kernel))):
        g, (group, own) = c * a["offset_group"] // 4, divmod(c, w.shape[1])
        places = (
            np.indices(out).T * a["strides"] + np.multiply(tap, a["dilations"]) - a["pads"][:rank]
        )
        places = places.T + offset[n, g, k]
        column = ndimage.map_coordinates(x[n, c], places, order=1, mode="grid-constant")
        column *= 1 if mask is None else mask.reshape(2, a["offset_group"], -1, *out)[n, g, k]
        for o in np.arange(len(w)).reshape(a["group"], -1)[group]:
            y[n, o] += w[o, own][tap] * column
    return [y if b is None else y + b.reshape(-1, *[1] * rank)]


@settings(max_examples=20)
@given(st.integers(1, 3), ints(2, 1, 2), st.booleans(), st.booleans(), st.data())
def test_deform_conv(rank, groups, extras, stored, data):
    steps = [data.draw(ints(rank, 1, most)) for most in (3, 2, 2)]
    pads = data.draw(ints(2 * rank, 0, 2))
    model, feeds = deform_conv(*steps, pads, groups, extras, ["w", "b"] * stored)
    assert_same(model, feeds, oracle=deform_conv_by_loops)


def roi_align(count=9, seed=0, **attributes):
    corners = random(count, 2, seed=seed, scale=8) + 6  # Some lie outside, and some are inverted.
    boxes = np.concatenate([corners, corners + random(count, 2, seed=seed + 1, scale=12) + 12], 1)
    inputs = {"x": random(2, 3, 9, 12), "boxes": boxes, "images": np.arange(count) % 2}
    return one_node("RoiAlign", inputs, **attributes)


@settings(max_examples=20)
@given(
    st.integers(0, 99), ints(2, 1, 4), st.integers(0, 3), st.sampled_from(["avg", "max"]),
    st.sampled_from([0.25, 1.0]), st.sampled_from(["half_pixel", "output_half_pixel"]),
)  # fmt: skip
def test_roi_align(seed, size, samples, mode, scale, shift):
    model, feeds = roi_align(
        seed=seed, output_height=size[0], output_width=size[1], sampling_ratio=samples,
        mode=mode if samples else "avg", spatial_scale=scale, coordinate_transformation_mode=shift,
    )  # fmt: skip
    assert_same(model, feeds, oracle=evaluate)


@pytest.mark.parametrize("samples", [0, 2])
def test_roi_align_of_no_boxes(samples):
    assert_same(*roi_align(0, output_height=2, sampling_ratio=samples), oracle=evaluate)


def test_roi_align_counts_a_sample_on_the_very_edge():
    inputs = {"x": random(1, 2, 8, 17), "boxes": np.float32([[-5, 9, 11, 25]]), "images": [0]}
    assert_same(*one_node("RoiAlign", inputs, spatial_scale=0.5, output_height=3, output_width=2))


def test_roi_align_of_an_old_opset_has_no_half_pixel_shift():
    assert_same(*roi_align(opset=10, output_height=2, output_width=3, sampling_ratio=2))


TRANSFORMS = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
TRANSFORMS += ["half_pixel_symmetric", "tf_crop_and_resize"]


@pytest.mark.skipif(
    onnx.defs.onnx_opset_version() < 29, reason="older evaluators place corners otherwise"
)
@settings(max_examples=50)
@given(
    st.sampled_from(["linear", "cubic", "nearest"]), st.sampled_from(TRANSFORMS), ints(2, 0, 1),
    st.sampled_from([None, "stretch", "not_larger", "not_smaller"]), ints(2, 2, 20),
    st.sampled_from([None, [3, 2]]),
    st.sampled_from(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
)  # fmt: skip
def test_resize(mode, transform, switches, policy, size, axes, rounding):
    assume(axes or policy in (None, "stretch"))
    nearest, whole = mode == "nearest", [] if axes else [2, 3]
    roi = [0] * len(whole) + [0.13, -0.21] + [1] * len(whole) + [0.87, 1.17]
    inputs = {
        "x": random(2, 3, *((8, 16) if nearest else (11, 14))),  # So that ties are exact.
        "roi": np.float32(roi) if "crop" in transform else None,
        "scales": None if policy else np.float32([1] * len(whole) + [n / 8 + 0.0317 for n in size]),
        "sizes": np.array(whole + [2 ** (n % 5 + 1) if nearest else n for n in size])
        if policy
        else None,
    }
    model, feeds = one_node(
        "Resize", inputs, ["roi", "scales", "sizes"], opset=19, mode=mode, axes=axes,
        coordinate_transformation_mode=transform, keep_aspect_ratio_policy=policy,
        antialias=0 if nearest else switches[0], exclude_outside=0 if nearest else switches[1],
        nearest_mode=rounding, extrapolation_value=7.0, cubic_coeff_a=-0.5,
    )  # fmt: skip
    assert_same(model, feeds, oracle=evaluate)
