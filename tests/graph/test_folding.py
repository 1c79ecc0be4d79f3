"""What `tidy` computes ahead, though the usual folder would leave it."""

import models
import numpy as np
import pytest
from models import random

from trtsmith.graph.tidy import tidy
from trtsmith.runtime.onnxruntime.runner import OnnxRunner


def test_large_weights_are_standardised_once():
    text = """(float[1,128,4,4] x) => (float[1,128,4,4] y) {
        r = Reshape(w, rows)  m = ReduceMean<axes=[0,2], keepdims=0>(r)  k = ReduceMean<axes=[0,2]>(r)
        d = Sub(r, k)  s = Mul(d, d)  v = ReduceMean<axes=[0,2], keepdims=0>(s)
        n = BatchNormalization(r, gain, gain, m, v)  f = Reshape(n, filters)  y = Conv(x, f)
    }"""
    shapes = dict(rows=[1, 128, -1], filters=[128, 128, 1, 1])
    model = models.graph(text, w=1 + random(128, 128, 1, 1), gain=random(128), **shapes)
    assert [node.op_type for node in tidy(model).graph] == ["Conv"]
    x = random(1, 128, 4, 4)
    before, after = (OnnxRunner(each, literal=True)(x)["y"] for each in (model, tidy(model)))
    np.testing.assert_allclose(after, before, atol=1e-4 * abs(before).max())


def test_the_widths_of_a_traced_pad_settle_its_shape():
    text = """(float[N,5] x) => (float[A,B] y) {
        zeros = ConstantOfShape<value=int64[1] {0}>(three)  widths = Concat<axis=0>(zeros, three)
        p = Pad(x, widths)  y = Relu(p)
    }"""
    assert tidy(models.graph(text, three=[3])).graph.outputs[0].shape[1] == 8


@pytest.mark.parametrize(
    ("opset", "dtype", "constant"),
    [
        (13, "float32", "BatchNormalization(w, gain, gain, gain, gain)"),
        (17, "float16", "ReduceMean<axes=[0]>(w)"),
    ],
)
def test_what_the_evaluator_gets_wrong_is_not_folded(opset, dtype, constant):
    text = f"(float[4] x) => (float[A,4] y) {{ c = {constant}  f = Cast<to=1>(c)  y = Add(x, f) }}"
    weights = dict(w=(1 + random(5000, 4, scale=0.1)).astype(dtype), gain=2 + random(4, scale=0.3))
    model, x = models.graph(text, opset, **weights), random(4)
    before, after = (OnnxRunner(each, literal=True)(x)["y"] for each in (model, tidy(model)))
    np.testing.assert_allclose(after, before, atol=2e-3)
