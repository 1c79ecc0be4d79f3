"""Inputs and outputs in other types than the source's."""

import models
import numpy as np
import onnx
import pytest

import trtsmith

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
PIXELS = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), np.uint8)
NORMALISED = ((PIXELS / 255 - MEAN) / STD).transpose(0, 3, 1, 2).astype(np.float32)


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_pixels_in_and_fp16_out(cli, on_gpu):
    result = cli(
        "build", models.residual_cnn(), "-o", "m.engine", "--batch", "2", "--uint8-image", "x",
        "--mean", str(MEAN)[1:-1], "--std", str(STD)[1:-1], "--fp16-io", "--save-onnx", "m.onnx",
        "--json", gpu=on_gpu,
    ).json  # fmt: skip
    assert result["inputs"] == [{"name": "x", "dtype": "uint8", "shape": [2, 16, 16, 3]}]
    output = trtsmith.load("m.engine" if on_gpu else "m.onnx")(PIXELS)["y"]
    assert output.dtype == np.float16
    assert models.error(output, models.reference("model.onnx", x=NORMALISED)["y"]) < 3e-3
    assert not on_gpu or trtsmith.verify("model.onnx", "m.engine", data=PIXELS).passed


def test_fp16_inputs_and_outputs_need_no_casts():
    result = trtsmith.export(models.mlp(), "m.onnx", batch=2, precision="fp16", fp16_io=True)
    assert {spec.dtype for spec in result.inputs + result.outputs} == {"float16"}
    assert "Cast" not in {node.op_type for node in onnx.load("m.onnx").graph.node}


def test_an_output_that_fp16_cannot_hold_is_a_miss():
    source = models.save("(float[4] x) => (float[4] y) { y = Mul(x, k) }", k=1e7)
    with pytest.raises(trtsmith.ToleranceError, match="Inf"):
        trtsmith.export(source, "m.onnx", precision="fp16", fp16_io=True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"uint8_images": "y"}, "must name a float32 NCHW input"),
        ({"uint8_images": "x", "mean": [1, 2]}, "has 3 channels"),
        ({"uint8_images": "x", "std": "0"}, "cannot be zero"),
        ({"mean": 0.5}, "apply to --uint8-image"),
        ({"fp16_io": True}, "needs a precision"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(trtsmith.InputError, match=words):
        trtsmith.export(models.residual_cnn(), "m.onnx", batch=2, **options)
