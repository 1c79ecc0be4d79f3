"""Files of older opsets get the rewrites too."""

import models
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import random
from rewriting import PRECISIONS, count, rewritten

import trtsmith
from trtsmith.graph.tidy import raise_opset, tidy
from trtsmith.passes.rewrites import apply_rewrites, default_rewrites
from trtsmith.runtime.onnxruntime.runner import OnnxRunner

USUAL = dict(
    mean="ReduceMean<axes=[-1]>(x)",
    centred="Sub(x, m)",
    square="Pow(c, two)",
    variance="ReduceMean<axes=[2]>(q)",
    normed="Div(c, d)",
    result="Add(s, shift)",
)
CHANGES = [  # And whether it still is a LayerNorm.
    ({}, True),
    ({"square": "Mul(c, c)"}, True),
    ({"result": "Add(shift, s)"}, True),
    ({"mean": "ReduceMean<axes=[1]>(x)"}, False),
    ({"mean": "ReduceMean<axes=[-1]>(z)"}, False),
    ({"mean": "ReduceMax<axes=[-1]>(x)"}, False),
    ({"centred": "Sub(m, x)"}, False),
    ({"square": "Pow(x, two)"}, False),
    ({"variance": "ReduceMean<axes=[1]>(q)"}, False),
    ({"normed": "Div(x, d)"}, False),
    ({"result": "Add(s, column)"}, False),
]
SPELLED = """(float[N,T,6] z) => (float[N,T,6] y) {{
    x = Tanh(z)  m = {mean}  c = {centred}  q = {square}  v = {variance}  e = Add(v, epsilon)
    d = Sqrt(e)  n = {normed}  s = Mul(n, gain)  y = {result}
}}"""


@settings(max_examples=120)
@given(st.sampled_from(CHANGES), st.sampled_from([9, 11, 14, 17]), PRECISIONS)
def test_layer_norm(change, opset, precision):
    weights = dict(gain=random(6), shift=1 - random(6), column=random(6, 1), two=2.0, epsilon=0.3)
    text = SPELLED.format(**USUAL | change[0])
    result = rewritten("layer-norm", text, random(2, 6, 6), precision, opset=opset, **weights)
    assert count(result, "LayerNormalization") == change[1]


@pytest.mark.parametrize(("body", "opset"), [("y = Conv(x, w)", 17), ("y = Relu(x)", 11)])
def test_the_opset_is_raised_only_for_a_graph_that_changes(body, opset):
    text = f"(float[N,3,8,8] x) => (float[N,C,H,W] y) {{ {body} }}"
    model = tidy(models.graph(text, opset=11, w=random(8, 3, 3, 3)))
    result, changed = apply_rewrites(model, default_rewrites(None))
    assert result.opset_imports[""] == opset and bool(changed) == (opset == 17)
    assert model.opset_imports[""] == 11


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("operator", "opset", "scale"),
    [("Upsample", 9, 2), ("Upsample", 9, 2.5), ("Resize", 10, 1.5), ("Resize", 10, 0.7)],
)
def test_an_old_resize_keeps_its_pixels_at_a_newer_opset(operator, opset, scale, mode):
    text = f'(float[1,2,7,9] x) => (float[1,2,H,W] y) {{ y = {operator}<mode="{mode}">(x, s) }}'
    model, x = tidy(models.graph(text, opset=opset, s=[1.0, 1.0, scale, scale])), random(1, 2, 7, 9)
    before = OnnxRunner(model, literal=True)(x)["y"]
    raise_opset(model, 17, "This")
    np.testing.assert_allclose(OnnxRunner(model, literal=True)(x)["y"], before, atol=1e-5)


@pytest.mark.parametrize("executed", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_file_of_opset_11_builds_with_the_rules_that_start_from_a_norm(executed):
    norm = SPELLED.format(**USUAL).replace("6]", "64]").replace("y = Add", "u = Add")
    text = norm.removesuffix("}") + "t = Transpose<perm=[0,2,1]>(u)  k = Conv(t, w)"
    text += "  y = Transpose<perm=[0,2,1]>(k) }"
    weights = dict(gain=random(64), shift=random(64), w=random(64, 64, 1, scale=0.1))
    source = models.save(text, opset=11, two=2.0, epsilon=1e-5, **weights)
    options = {} if executed else {"targets": "sm86"}
    result = trtsmith.build(source, "m.engine", shapes={"z": "1:2:4,1:16:50,64"}, **options)
    assert result.verification.engine_executed == executed
    assert {"layer-norm", "channel-norm"} <= result.rewrites.keys()
