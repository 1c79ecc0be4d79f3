"""The rules that spare a copy between convolutions."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from models import random
from rewriting import PRECISIONS, count, pairs, rewritten, rewritten_nodes

ACTIVATIONS = {
    "none": "a = Identity(c)",
    "relu": "a = Relu(c)",
    "silu": "s = Sigmoid(c)  a = Mul(c, s)",
    "capped": "a = Clip(c, , half)",
}
CUTS = {  # Of 12 channels, and whether convolutions can take their place.
    "p, q = Split<axis=1>(a, sizes)": True,
    "p, q = Split<axis=-3, num_outputs=2>(a)": True,
    "p = Slice(a, zero, five, one)  q = Slice(a, back, end, one, one)": True,
    "p = Slice(a, zero, five, one)  q = Slice(a, one, end, one)": False,
    "p = Slice(a, zero, five, one)  q = Slice(a, five, end, one, two)": False,
    "p = Slice(a, zero, five, one)  q = Neg(a)": False,
    "p, q = Split<axis=0, num_outputs=2>(a)": False,
}
INDICES = dict(zero=[0], one=[1], two=[2], five=[5], back=[-4], end=[99], sizes=[5, 7], half=0.5)


@settings(max_examples=120)
@given(
    st.sampled_from(list(CUTS)),
    st.sampled_from(list(ACTIVATIONS)),
    st.sampled_from([1, 2]),
    st.booleans(),
    PRECISIONS,
)
def test_split_filters(cut, activation, groups, is_joined, precision):
    ends = "y = Concat<axis=1>(q, p)  z = Tanh(q)" if is_joined else "y = Tanh(p)  z = Tanh(q)"
    text = f"""(float[2,4,H,W] x) => (float[A,B,C,D] y, float[E,F,G,I] z) {{
        c = Conv<group={groups}, pads=[1,0,1,2], strides=[2,1]>(x, w, b)
        {ACTIVATIONS[activation]}  {cut}  {ends} }}"""
    weights = dict(w=random(12, 4 // groups, 3, 3, scale=0.2), b=random(12), **INDICES)
    result = rewritten("split-filters", text, random(2, 4, 6, 5), precision, opset=18, **weights)
    splits = CUTS[cut] and groups == 1 and (activation in ("none", "relu") or not is_joined)
    assert count(result, "Conv") == 1 + splits
    assert not splits or not count(result, "Slice") + count(result, "Split")


def test_a_result_that_is_cut_and_is_an_output_stays_whole():
    text = """(float[2,4,5,5] x) => (float[A,B,C,D] c, float[E,F,G,H] y) {
        c = Conv(x, w)  y = Slice(c, zero, five, one) }"""
    weights = dict(w=random(12, 4, 1, 1), **INDICES)
    result = rewritten("split-filters", text, random(2, 4, 5, 5), ("fp32", 1e-5), **weights)
    assert count(result, "Slice") == 1


GROUP_NORM = """r = Reshape(x, groups)  i = InstanceNormalization(r, ones, zeros)  s = Shape(x)
    n = Reshape(i, s)  m = Mul(n, gain)  y = Add(m, shift)"""


def group_norm(channels, groups=1):
    ones, gain = np.ones(groups, np.float32), random(channels, 1, 1)
    return dict(ones=ones, zeros=0 * ones, gain=gain, shift=1 - gain, groups=[0, groups, -1])


@given(st.sampled_from([2, 6, 16]), st.sampled_from([1, 2]), pairs(2, 6), st.sampled_from(["N", 2]))
def test_one_group(channels, groups, sizes, batch):
    x, weights = random(2, channels, *sizes), group_norm(channels, groups)
    x[1] *= 5
    assert len(rewritten_nodes("one-group", GROUP_NORM, x, batch, **weights)) == (groups == 1)


@given(st.sampled_from([(0, 512), (100, 1), (0, 8192)]), PRECISIONS)
def test_one_group_loses_nothing_of_values_that_16_bits_hold(spread, precision):
    text = f"(float[N,8,4,6] z) => (float[N,8,4,6] y) {{ x = Neg(z)  {GROUP_NORM} }}"
    z = spread[0] + spread[1] * np.clip(np.round(random(2, 8, 4, 6) * 3 - 3), -7, 7)
    result = rewritten("one-group", text, z, precision, **group_norm(8))
    assert not count(result, "InstanceNormalization")
