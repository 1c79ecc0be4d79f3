"""The rule that drops a mask of zeros."""

import models
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import random

from trtsmith.graph.tidy import tidy
from trtsmith.passes.precision.typing import in_precision
from trtsmith.passes.rewrites import apply_rewrites
from trtsmith.runtime.onnxruntime.runner import OnnxRunner

_OF_POSITIONS = (
    "r = Range({}, n, one)  b = GreaterOrEqual(r, {})  e = Expand(b, s)  m = Where(e, {})"
)
MASKS = {  # And whether each is idle.
    _OF_POSITIONS.format("zero", "zero", "nothing, fill"): True,
    _OF_POSITIONS.format("zero", "one", "nothing, fill"): False,
    _OF_POSITIONS.format("zero", "zero", "unit, nothing"): False,
    "f = Sub(n, one)  r = Range(less, f, one)  b = GreaterOrEqual(r, zero)  m = Where(b, nothing, fill)": False,
    "m = Expand(nothing, s)": True,
    "o = ConstantOfShape<value=float[1] {1}>(s)  h = Sub(unit, o)  m = Mul(h, fill)": True,
    "o = ConstantOfShape(s)  h = Sub(unit, o)  g = Mul(h, x)  m = Neg(g)": False,
    "m = Expand(by_head, s)": False,
}
NUMBERS = dict(zero=0, one=1, less=-1, nothing=0.0, unit=1.0, fill=-1e4)


def is_dropped(text, shapes, precision="fp32"):
    by_head = np.float32([0, 1]).reshape(2, 1, 1)
    model = in_precision(precision, tidy(models.graph(text, **NUMBERS, by_head=by_head)))
    result, changed = apply_rewrites(model, {"idle-mask": None})
    for shape in shapes:
        before, after = (OnnxRunner(m, literal=True)(random(*shape))["y"] for m in (model, result))
        np.testing.assert_array_equal(after, before, strict=True)
    return bool(changed)


@settings(max_examples=30)
@given(
    st.sampled_from(sorted(MASKS)),
    st.sampled_from(["x, m", "m, x"]),
    st.sampled_from(["fp32", "fp16"]),
)
def test_only_a_mask_of_zeros_is_dropped(mask, order, precision):
    text = f"""(float[N,2,T,T] x) => (float[N,2,T,T] y) {{
        s = Shape(x)  t = Shape<start=3>(x)  n = Squeeze(t)  {mask}  a = Add({order})  y = Softmax(a)
    }}"""
    assert is_dropped(text, [(1, 2, 2, 2), (3, 2, 5, 5)], precision) == MASKS[mask]


@pytest.mark.parametrize("batch", ["1", "N"])
def test_a_mask_that_broadcasts_the_scores_stays(batch):
    text = f"""(float[{batch},T,4] x) => (float[3,T,4] y) {{
        s = Constant<value_ints=[3,1,4]>()  m = Expand(nothing, s)  a = Add(x, m)  y = Softmax(a)
    }}"""
    assert not is_dropped(text, [(1, 5, 4)])


def test_a_mask_that_has_the_sizes_of_another_input_stays():
    text = """(float[N,4] x, float[M,4] o) => (float[K,4] y) {
        s = Shape(o)  m = ConstantOfShape(s)  a = Add(x, m)  y = Softmax(a)
    }"""
    assert not apply_rewrites(tidy(models.graph(text)), {"idle-mask": None})[1]
