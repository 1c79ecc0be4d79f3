"""Each rule's form builds over a range of shapes, and its engine computes the operator."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from lowering import assert_builds, assert_executes, evaluate, one_node, run
from models import random

from trtsmith.compile.builder import Builder
from trtsmith.core.shapes import parse_profiles, resolve_profiles
from trtsmith.formats.options.groups import BuilderSettings
from trtsmith.graph.describe import input_specs
from trtsmith.graph.tidy import tidy
from trtsmith.passes.repairs import repaired
from trtsmith.prepare.lowering import lower_blockers

IMAGE, IMAGES = random(2, 4, 9, 12), "1:2:3,4,7:9:20,7:12:20"
BOXES = np.float32(
    [[1.13, 2.31, 20.57, 18.29], [4.07, 4.43, 30.71, 31.19], [-5.23, 9.11, 11.37, 25.61]]
)
WINDOW = {"kernel_shape": [3, 2], "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}


def integers(low, high, *shape, dtype="int64", seed=0):
    return np.random.default_rng(seed).integers(low, high, shape, dtype)


def example(op, inputs, weights=(), ranges=None, **options):
    """Inputs keep the shapes of their arrays, but for those in `ranges`."""
    name = "-".join(map(str, [op, options.pop("kind", "")])).rstrip("-")
    newer = options.get("opset", 0) > onnx.defs.onnx_opset_version()
    skip = pytest.mark.skipif(newer, reason="the installed onnx lacks its opset")
    return pytest.param(op, inputs, weights, ranges or {}, options, id=name, marks=skip)


def resize(kind, sizes, roi=None, **attributes):
    inputs = {"x": IMAGE, "roi": roi, "scales": None, "sizes": np.array(sizes)}
    return example(
        "Resize", inputs, ["roi", "sizes"], {"x": IMAGES}, kind=kind, axes=[2, 3], **attributes
    )


def roi_align(kind, **attributes):
    inputs, size = (
        {"x": IMAGE, "boxes": BOXES, "at": np.array([0, 1, 0])},
        {"output_height": 3, "output_width": 2},
    )
    return example(
        "RoiAlign",
        inputs,
        (),
        {"x": "2,4,7:9:20,7:12:20"},
        kind=kind,
        spatial_scale=0.5,
        **size,
        **attributes,
    )


def scatter(op, kind, count):
    indices = integers(-6, 6, count, 1 if op == "ScatterND" else 4)
    inputs = {"data": random(6, 4), "at": indices, "updates": random(count, 4, seed=1)}
    return example(op, inputs, (), {"data": "6:6:9,4"}, kind=kind, reduction=kind)


def bits(op, dtype, mask=None, **options):
    limits = np.iinfo(dtype)
    a, b = (integers(limits.min, limits.max, 2, 16, dtype=dtype, seed=n) for n in (0, 1))
    inputs = (
        {"a": a}
        if op == "BitwiseNot"
        else {"a": a, "b": b if mask is None else np.array(mask, dtype)}
    )
    ranges = dict.fromkeys(["a"] if mask is not None else inputs, "1:2:4,16")
    return example(
        op, inputs, ["b"] * (mask is not None), ranges, kind=dtype, outputs=[dtype], **options
    )


EXAMPLES = pytest.mark.parametrize(("op", "inputs", "weights", "ranges", "options"), [
    example("AffineGrid", {"t": random(2, 2, 3), "size": [2, 3, 6, 7]}, ["size"], opset=20),
    example(
        "DeformConv", {"x": IMAGE, "w": random(6, 2, 3, 3), "offset": random(2, 36, 7, 10, seed=1),
        "b": random(6), "mask": random(2, 18, 7, 10, seed=2)}, ["w", "b"],
        {"x": "1:2:3,4,9,12", "offset": "1:2:3,36,7,10", "mask": "1:2:3,18,7,10"},
        opset=19, group=2, offset_group=2,
    ),
    roi_align("mean", sampling_ratio=2),
    roi_align("max", sampling_ratio=2, mode="max"),
    roi_align("adaptive"),
    resize("linear", [4, 5], mode="linear", antialias=1),
    resize("cubic", [4, 15], mode="cubic", antialias=1, exclude_outside=1),
    resize("aspect", [6, 6], mode="linear", keep_aspect_ratio_policy="not_larger"),
    resize(
        "crop", [4, 5], np.float32([0.13, 0.21, 0.83, 1.27]), mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
    ),
    example("DFT", {"x": random(2, 16, 1)}, (), {"x": "1:2:3,8:16:32,1"}, onesided=1),
    example("DFT", {"x": random(2, 200, 3, 2)}, kind="inverse", inverse=1),
    example(
        "STFT", {"x": random(2, 50, 2), "step": 7, "window": random(12)}, ["step", "window"],
        {"x": "2,20:50:90,2"}, onesided=0,
    ),
    scatter("ScatterND", "add", 20),
    scatter("ScatterND", "max", 4),
    scatter("ScatterElements", "mul", 20),
    scatter("ScatterElements", "min", 4),
    example(
        "Col2Im", {"x": random(2, 12, 24), "image": [6, 8], "block": [3, 2]}, ["image", "block"],
        {"x": "1:2:4,12,24"}, strides=[1, 2], pads=[1, 0, 1, 0],
    ),
    example("MaxPool", {"x": IMAGE}, (), {"x": IMAGES}, outputs=["float", "int64"], **WINDOW),
    example("AveragePool", {"x": IMAGE}, (), {"x": IMAGES}, opset=19, **WINDOW),
    example("LpPool", {"x": IMAGE}, (), {"x": IMAGES}, p=3, **WINDOW),
    example("GlobalLpPool", {"x": IMAGE}, (), {"x": IMAGES}, p=3),
    example(
        "MaxUnpool", {"x": random(1, 2, 3), "at": np.array([[[1, 2, 5], [6, 9, 10]]])},
        kernel_shape=[2], strides=[2],
    ),
    example("ArgMax", {"x": random(12)}, (), {"x": "2:12:20"}, outputs=["int64"], keepdims=0),
    bits("BitwiseAnd", "int32"),
    bits("BitwiseXor", "int64"),
    bits("BitwiseOr", "uint8", 0b10110),
    bits("BitwiseNot", "int32"),
    bits("BitShift", "int32", 7, opset=28, direction="RIGHT"),
    bits("BitShift", "uint8", 3, direction="LEFT"),
    example("Log1p", {"x": random(4, 9, scale=0.4) ** 2}, opset=29),
    example("Expm1", {"x": random(4, 9, scale=0.4)}, opset=29),
    example("CumProd", {"x": random(3, 6), "axis": 1}, ["axis"], {"x": "3,1:6:9"}, opset=26),
    example("Mod", {"a": random(4, 9, scale=3), "b": random(9, seed=1)}, opset=28),
    example("Det", {"x": random(5, 3, 3)}, (), {"x": "1:5:8,3,3"}),
    example("MatMul", {"a": random(4), "b": random(2, 4, 3)}),
    example(
        "BatchNormalization", {"x": IMAGE} | {n: random(4, seed=ord(n)) ** 2 for n in "sbmv"},
        "sbmv", outputs=["float"] * 3, training_mode=1,
    ),
    example("SoftmaxCrossEntropyLoss", {"x": random(3, 5), "labels": [1, 4, 0]}, reduction="none"),
])  # fmt: skip


def prepared(op, inputs, weights, ranges, options):
    model, feeds = one_node(op, inputs, weights, **options)
    return model, feeds, {name: array.shape for name, array in feeds.items()} | ranges


@pytest.fixture(scope="module")
def builder():
    with Builder(BuilderSettings(), None) as started:
        yield started


@EXAMPLES
def test_it_builds(builder, op, inputs, weights, ranges, options):
    model, _, shapes = prepared(op, inputs, weights, ranges, options)
    profiles = resolve_profiles(input_specs(graph := ir.from_proto(model)), parse_profiles(shapes))
    found = lower_blockers(builder, repaired(tidy(graph, profiles), profiles)[0], profiles)
    assert not found.blockers
    assert all(node.name != "node" for node in found.graph.graph)
    assert builder.build(found.graph, profiles).size


def oracle(model, feeds):
    complex_signal = model.graph.node[0].op_type == "STFT"  # ONNX Runtime 1.30 gets that wrong.
    return (evaluate if model.opset_import[-1].version > 22 or complex_signal else run)(
        model, feeds
    )


@pytest.mark.gpu
@EXAMPLES
def test_its_engine_is_right(op, inputs, weights, ranges, options):
    model, feeds, shapes = prepared(op, inputs, weights, ranges, options)
    assert_executes(model, feeds, oracle=oracle, shapes=shapes)
    assert_builds(model, feeds, shapes=shapes)  # In the default precision, executed on the way.
