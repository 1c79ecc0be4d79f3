"""Frames become the same pixels in a graph, on the CPU, and in the libraries that train models."""

import models
import numpy as np
import pictured
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pictured import WAYS
from PIL import Image

import trtsmith
from trtsmith.core.shapes import parse_axes
from trtsmith.formats.options.groups import Preprocessing
from trtsmith.formats.records import PictureInput, Steps
from trtsmith.graph.passes import Context
from trtsmith.graph.tidy import tidy
from trtsmith.runtime.onnxruntime.runner import OnnxRunner
from trtsmith.tasks.steps import frames
from trtsmith.tasks.steps.grafting import Grafting
from trtsmith.tasks.steps.images import fitted, in_a_frame, laid
from trtsmith.tasks.steps.placement import place

SIDES = st.integers(1, 150)


def steps_for(sides, options):
    profile = {"x": parse_axes(f"1,3,{sides}")}
    return Steps((profile,), Preprocessing(**options), PictureInput("x", False), frames=True)


def prepared_by_graph(steps, sizes):
    profiles = [{"x": parse_axes(f"1,{sizes},3")}]
    model = models.graph("(float[1,3,H,W] x) => (float[1,3,H,W] y) { y = Identity(x) }", 11)
    return OnnxRunner(
        tidy(Grafting(steps=steps)(model, Context(profiles=profiles)).model, profiles), literal=True
    )


@pytest.mark.parametrize(("sides", "options"), WAYS)
def test_a_graph_makes_the_very_pixels_of_the_cpu(sides, options):
    steps = steps_for(sides, options)
    any_size = prepared_by_graph(steps, "1:50:150,1:50:150")

    @given(SIDES, SIDES)
    def check(height, width):
        frame = np.random.default_rng(0).integers(0, 256, (1, height, width, 3), np.uint8)
        expected = frames.reference(frame, steps, "float32")
        np.testing.assert_array_equal(any_size(frame)["y"], expected)

    check()
    for size in ((54, 96), (37, 151), (24, 32), (9, 5)):
        frame = pictured.photo(*size)[None]
        found = prepared_by_graph(steps, f"{size[0]},{size[1]}")(frame)["y"]
        np.testing.assert_array_equal(found, frames.reference(frame, steps, "float32"))


@pytest.mark.parametrize(("sides", "options"), WAYS)
@given(SIDES, SIDES)
def test_a_standard_frame_gives_the_model_the_same_input(sides, options, height, width):
    steps, pixels = steps_for(sides, options), pictured.photo(height, width)
    placement = in_a_frame((height, width), steps, [{"x": parse_axes("1,1:50:150,1:50:150,3")}])
    frame = laid(pixels, placement, steps.preprocessing) if placement else pixels
    np.testing.assert_array_equal(
        *(frames.reference(a[None], steps, "float32") for a in (frame, pixels))
    )
    assert ":" in sides or frame.shape[:2] in ((28, 28), (24, 32), (32, 32))


@pytest.mark.parametrize(
    ("size", "sides", "options", "scaled", "start", "canvas"),
    [
        ((1080, 1920), "640,640", {"fit": "letterbox"}, (360, 640), (140, 0), (640, 640)),
        ((427, 640), "640,640", {"fit": "letterbox"}, (427, 640), (106, 0), (640, 640)),
        ((1080, 1920), "1:640:640,1:640:640", {"fit": "letterbox", "multiple": 32}, (360, 640), (12, 0), (384, 640)),
        ((375, 500), "224,224", {"fit": "crop", "short_side": 256}, (256, 341), (-16, -58), (224, 224)),
        ((37, 151), "48,16:320:960", {"fit": "aspect"}, (48, 196), (0, 0), (48, 196)),
        ((37, 151), "48,320", {"fit": "aspect"}, (48, 196), (0, 0), (48, 320)),
        ((480, 640), "1:800:1333,1:800:1333", {"fit": "aspect", "short_side": 800}, (800, 1066), (0, 0), (800, 1066)),
        ((1080, 1920), "1:800:1333,1:800:1333", {"fit": "aspect", "short_side": 800}, (750, 1333), (0, 0), (750, 1333)),
        ((191, 384), "32:640:960,32:640:960", {"fit": "aspect", "multiple": 32}, (192, 384), (0, 0), (192, 384)),
    ],
)  # fmt: skip
def test_placements(size, sides, options, scaled, start, canvas):
    placement = place(size, parse_axes(sides), Preprocessing(**options))
    assert tuple(zip(*placement, strict=True)) == (size, scaled, start, canvas)


@pytest.mark.ultralytics
@pytest.mark.frameworks
@pytest.mark.parametrize("size", [(1080, 1920), (720, 1280), (427, 640), (333, 500), (901, 517)])
def test_ultralytics_letterbox_makes_the_same_pixels(size):
    from ultralytics.data.augment import LetterBox

    pixels, square = pictured.photo(*size), parse_axes("640,640")
    ours = fitted(pixels, square, Preprocessing(fit="letterbox"))[0].astype(int)
    apart = np.abs(ours - LetterBox((640, 640))(image=pixels))
    assert apart.max() <= (size[1] not in (1920, 1280)) and apart.mean() < 0.01


def test_a_crop_is_pillows_resize_and_the_centre():
    pixels = pictured.photo(375, 500)
    theirs = Image.fromarray(pixels).resize((341, 256), Image.Resampling.BILINEAR)
    ours, _ = fitted(pixels, parse_axes("224,224"), Preprocessing(fit="crop", short_side=256))
    np.testing.assert_array_equal(ours, np.asarray(theirs)[16:240, 58:282])


def test_a_line_is_not_stretched_without_a_word():
    Image.fromarray(pictured.photo(37, 151)).save("line.png")
    source = pictured.passing_on("1,3,48,W")
    assert "--fit aspect keeps" in " ".join(trtsmith.run(source, "line.png").notes)
    result = trtsmith.run(source, "line.png", fit="aspect")
    assert result.arrays["y"].shape == (1, 3, 48, 196) and not result.notes


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (pictured.classifier, {"frames": "20:45:60,20:80:90", "fit": "crop", "resample": "bicubic"}),
        (pictured.reader, {"frames": "8:12:16,32:64:96", "fit": "aspect"}),
    ],
)  # fmt: skip
def test_an_engine_takes_frames_of_any_size_in_its_range(model, options, on_gpu):
    result = trtsmith.build(
        model(), "m.engine", batch="1:2:2", save_onnx="m.onnx", exact_budget=0, **options
    )
    assert [(spec.dtype, spec.shape[3]) for spec in result.inputs] == [("uint8", 3)]
    size = (13, 71) if model is pictured.reader else (33, 71)
    with trtsmith.load("m.engine" if on_gpu else "m.onnx") as runner:
        frame, steps = pictured.photo(*size)[None], runner._steps
        (found,) = runner(frame).values()
    own = models.reference("model.onnx", x=frames.reference(frame, steps, "float32"))
    assert models.error(found, *own.values()) < 1e-2


@pytest.mark.parametrize(
    ("shape", "options", "words"),
    [
        ("1,3,8,8", {"frames": "1080"}, "a height and a width"),
        ("1,8", {"frames": "8,8"}, "one input of four axes"),
        ("1,6,8,8", {"frames": "8,8"}, "takes 6 channels"),
        ("1,3,8,8", {"frames": "8,8", "mean": (1, 2)}, "one for each channel"),
        ("1,3,H,W", {"frames": "8,8", "fit": "letterbox", "batch": 1}, "has no range"),
        ("1,3,H,W", {"frames": "8,64", "shapes": {"x": "1,3,8,8:16:32"}}, "Add --fit"),
        ("1,3,8,8", {"frames": "8,8", "short_side": 4}, "goes with --fit crop"),
        ("1,3,8,8", {"frames": "8,8:9:9", "resample": "bicubic", "for_tensorrt": "8.6"}, "INT64"),
        ("1,3,8,8", {"frames": "8,8", "uint8_images": "x"}, "does not go with"),
    ],
)
def test_bad_options(shape, options, words):
    with pytest.raises(trtsmith.InputError, match=words):
        trtsmith.export(pictured.passing_on(shape), "m.onnx", **options)
