"""The rules for the masks of attention."""

import models
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import random

from trtsmith.formats.records import Types
from trtsmith.graph.tidy import tidy
from trtsmith.passes.precision.typing import Typing, in_precision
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


_REPEATED = "q = Unsqueeze(r, second)  b = GreaterOrEqual(q, {})"
CONDITIONS = {  # And whether each hides the same keys from every query.
    "c = And(k, k)": True,
    "c = Expand(k, s)": True,
    f"{_REPEATED.format('zero')}  c = And(b, k)": True,
    f"{_REPEATED.format('zero')}  e = And(k, b)  c = Expand(e, s)": True,
    f"{_REPEATED.format('one')}  c = And(b, k)": False,
    f"{_REPEATED.format('r')}  c = And(b, k)": False,
    f"{_REPEATED.format('zero')}  c = Or(b, k)": False,
}


@settings(max_examples=40)
@given(
    st.sampled_from(sorted(CONDITIONS)),
    st.sampled_from(["nothing, hidden", "nothing, hidden", "hidden, nothing", "nothing, fill"]),
    st.sampled_from(["fp16", "bf16"]),
    st.lists(st.integers(0, 1), min_size=15, max_size=15),
)
def test_only_a_mask_of_keys_becomes_a_logarithm(condition, fills, precision, shown):
    text = f"""(float[N,2,T,T] x, int64[N,1,1,T] mask) => (float[N,2,T,T] y) {{
        s = Shape(x)  t = Shape<start=3>(x)  n = Squeeze(t)  r = Range(zero, n, one)
        k = Cast<to=9>(mask)  {condition}  m = Where(c, {fills})  a = Add(x, m)  p = Softmax(a)
        u = IsNaN(p)  y = Where(u, nothing, p)
    }}"""
    graph = models.graph(text, **NUMBERS, second=[1], hidden=-np.inf)
    result, changed = apply_rewrites(
        model := in_precision(precision, tidy(graph)), {"key-mask": None}
    )
    inputs = {"x": random(3, 2, 5, 5), "mask": np.reshape(shown, (3, 1, 1, 5))}
    before, after = (OnnxRunner(each, literal=True)(inputs)["y"] for each in (model, result))
    np.testing.assert_array_equal(after, before, strict=True)
    assert bool(changed) == (CONDITIONS[condition] and fills == "nothing, hidden")


def test_a_mask_that_may_have_more_queries_than_the_scores_stays():
    text = """(float[N,2,Q,T] x, bool[N,1,1,T] k) => (float[N,2,T,T] y) {
        s = Shape(k)  i = Gather(s, square)  c = Expand(k, i)  m = Where(c, nothing, hidden)
        a = Add(x, m)  y = Softmax(a)
    }"""
    graph = models.graph(text, **NUMBERS, square=[0, 1, 3, 3], hidden=-np.inf)
    assert not apply_rewrites(in_precision("fp16", tidy(graph)), {"key-mask": None})[1]


GUARDED = {  # And whether no row can be NaN.
    "m = Where(k, nothing, least)  a = Add(s, m)": True,
    "m = Where(k, nothing, least)  h = Mul(s, half)  a = Add(m, h)": True,
    "a = Add(s, causal)": True,
    "m = Where(k, least, hidden)  a = Add(s, m)": False,
    "w = Where(k, nothing, least)  m = Add(w, w)  a = Add(s, m)": False,
    "w = Where(k, nothing, least)  d = Add(w, w)  m = Mul(d, half)  a = Add(s, m)": False,
    "h = Where(k, s, hidden)  a = Add(h, causal)": False,
}


@settings(max_examples=40)
@given(
    st.sampled_from(sorted(GUARDED)),
    st.sampled_from(["fp16", "bf16"]),
    st.lists(st.booleans(), min_size=4, max_size=4),
)
def test_only_a_guard_behind_a_finite_mask_is_dropped(masking, precision, shown):
    text = f"""(float[N,4,4] x, bool[N,1,4] k) => (float[N,4,4] y) {{
        s = MatMul(x, x)  {masking}  p = Softmax(a)  u = IsNaN(p)  g = Where(u, nothing, p)
        y = MatMul(g, x)
    }}"""
    least = np.finfo(np.float32).min
    numbers = dict(least=least, causal=np.triu(np.full((4, 4), least), 1), hidden=-np.inf, half=0.5)
    graph = tidy(models.graph(text, **NUMBERS, **numbers))
    wide = [n.name for n in graph.graph if n.outputs[0].name in "mwdap"]
    model = Typing(types=Types(precision, dict.fromkeys(wide, "")))(graph).model
    result, changed = apply_rewrites(model, {"idle-guard": None})
    inputs = {"x": random(2, 4, 4), "k": np.array([[shown], [[False] * 4]])}
    before, after = (OnnxRunner(each, literal=True)(inputs)["y"] for each in (model, result))
    np.testing.assert_array_equal(after, before, strict=True)
    assert bool(changed) == GUARDED[masking]
