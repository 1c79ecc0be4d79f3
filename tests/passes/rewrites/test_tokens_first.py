"""The rules that put the tokens first ahead of self-attention."""

import models
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import random

from trtsmith.graph.tidy import tidy
from trtsmith.passes.rewrites import apply_rewrites
from trtsmith.runtime.onnxruntime.runner import OnnxRunner

RULES = dict.fromkeys(("three-projections", "tokens-first"))
APART = " ".join(
    f"{n}p = MatMul({{0}}, w{n})  {n}b = Add(b, {n}p)  {n}h = Reshape({n}b, heads)"
    f"  {n} = Transpose<perm=[0,2,1,3]>({n}h)"
    for n in "qkv"
)
JOINED = "p = MatMul(n, w)  h = Reshape(p, parts)  t = Transpose<perm=[2,0,3,1,4]>(h) "
PICKS = {
    "Gather": "{0} = Gather(t, i{0})  {1} = Gather(t, i{1})  {2} = Gather(t, i{2})",
    "Split": "qs, ks, vs = Split(t)  {0} = Squeeze(qs, zero)"
    "  {1} = Squeeze(ks, zero)  {2} = Squeeze(vs, zero)",
    "Slice": "qs = Slice(t, zero, one, zero)  ks = Slice(t, one, two, zero)  vs = Slice(t, two, three, zero)"
    "  {0} = Squeeze(qs, zero)  {1} = Squeeze(ks, zero)  {2} = Squeeze(vs, zero)",
}
NUMBERS = dict(
    zero=[0],
    one=[1],
    two=[2],
    three=[3],
    rest=[-1, 4],
    never=[-99],
    back=[-1],
    iq=1,
    ik=2,
    iv=0,
    parts=[0, 0, 3, 2, 4],
)


def changed_by(projections, residual="x", tokens="T", heads=(0, 0, 2, 4)):
    """Return the rules that apply, once the result has given the same answers at several sizes."""
    text = f"""(float[N,{tokens},8] x) => (float[N,{tokens},8] y) {{
        n = LayerNormalization(x, g, b)  m = Mul(n, g)  {projections}
        kt = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, kt)  a = Softmax(s)  o = MatMul(a, v)
        u = Transpose<perm=[0,2,1,3]>(o)  z = Shape(x)  j = Reshape(u, z)  y = Add(j, {residual})
    }}"""
    weights = {f"w{n}": random(8, 8, seed=ord(n), scale=0.3) for n in "qkv"}
    weights |= dict(w=random(8, 24, scale=0.3), g=random(8, seed=1), b=random(8, seed=2))
    model = tidy(models.graph(text, heads=list(heads), **weights, **NUMBERS))
    result, changed = apply_rewrites(model, RULES)
    assert apply_rewrites(model, changed)[1] == changed
    for shape in [(1, 5), (3, 5), (2, 2), (4, 1)] if tokens == "T" else [(1, 6), (3, 6)]:
        before, after = (OnnxRunner(m, literal=True)(random(*shape, 8)) for m in (model, result))
        np.testing.assert_allclose(after["y"], before["y"], 1e-4, 1e-5)
    return set(changed)


@settings(max_examples=12)
@given(st.sampled_from("nm"), st.sampled_from("xnm"), st.sampled_from(["T", "6"]))
def test_three_projections_of_a_norm_get_the_tokens_first(rows, residual, tokens):
    assert changed_by(APART.format(rows), residual, tokens) == {"tokens-first"}


@settings(max_examples=15)
@given(st.sampled_from(sorted(PICKS)), st.permutations("qkv"), st.sampled_from(["T", "6"]))
def test_one_product_becomes_three_however_its_parts_are_picked(pick, order, tokens):
    assert changed_by(JOINED + PICKS[pick].format(*order), tokens=tokens) == set(RULES)


def test_the_count_of_heads_may_be_left_open():
    sizes = "nt = Shape<end=2>(x)  open = Concat<axis=0>(nt, rest) "
    assert changed_by(sizes + APART.format("n").replace("heads", "open")) == {"tokens-first"}


@pytest.mark.parametrize("heads", [(-1, 3, 2, 4), (-1, 2, 2, 4)])
def test_a_reshape_may_cut_the_tokens_into_windows(heads):
    assert changed_by(APART.format("n"), tokens="6", heads=heads) == {"tokens-first"}


@pytest.mark.parametrize(
    "projections",
    [
        APART.format("x"),
        JOINED
        + "r = Gather(t, iq)  q = Slice(r, three, never, three, back)  k = Gather(t, ik)  v = Gather(t, iv)",
        JOINED + "q = Gather(t, iq)  k = Gather(t, iq)  v = Gather(t, iv)",
        JOINED
        + "r = Slice(t, three, never, three, back)  q = Gather(t, iv)  k = Gather(r, iq)  v = Gather(r, ik)",
    ],
)
def test_other_projections_stay(projections):
    assert not changed_by(projections)
