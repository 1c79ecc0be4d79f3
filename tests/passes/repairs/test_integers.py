"""Operators that take UINT8, and not the INT32 that carries it."""

import models
import numpy as np
import pytest

import trtsmith


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "step",
    [
        "MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)",
        'Resize<mode="nearest">(x, , scales)',
        'Resize<mode="linear">(x, , scales)',
        "Clip(x, low)",
        "ReduceMax<axes=[1]>(x)",
        "Pad(x, pads)",
    ],
)
def test_pixels_are_pooled_and_resized_as_in_the_source(step, precision):
    text = f"(uint8[1,3,16,16] x) => (uint8[?,?,?,?] y) {{ y = {step} }}"
    weights = {"scales": [1, 1, 1.5, 1.5], "low": np.uint8(9), "pads": [0, 0, 1, 1] * 2}
    source, x = models.save(text, **weights), np.uint8(models.random(1, 3, 16, 16) * 99 % 256)
    trtsmith.build(source, "m.engine", precision=precision, save_onnx="m.onnx", targets=["sm86"])
    found, expected = (models.reference(path, x=x)["y"] for path in ("m.onnx", source))
    np.testing.assert_array_equal(found, expected, strict=True)
