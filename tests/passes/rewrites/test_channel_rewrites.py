"""The rules that spare a copy or a kernel between convolutions."""

import numpy as np
import pytest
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


@settings(max_examples=120)
@given(
    st.sampled_from([1, 2, 6]),
    st.integers(1, 3),
    st.sampled_from([0, 0, 1]),
    st.sampled_from(["Conv(n, point, b)", "Conv(x, point)", "Relu(n)"]),
    st.sampled_from([0, 30]),
    PRECISIONS,
)
def test_folded_norm(groups, kernel, padding, other, offset, precision):
    text = f"""(float[N,6,L] x) => (float[A,B,C] y, float[D,E,F] z) {{
        n = BatchNormalization(x, gain, b, mean, variance)
        y = Conv<group={groups}, pads=[{padding},0], strides=[2]>(n, w)  z = {other} }}"""
    weights = dict(w=random(12, 6 // groups, kernel), point=random(6, 6, 1), b=random(6))
    weights |= dict(gain=2 + random(6), mean=offset + random(6), variance=2 + random(6) ** 2)
    result = rewritten("folded-norm", text, random(2, 6, 9), precision, **weights)
    assert count(result, "BatchNormalization") == bool(padding or offset or "Relu" in other)


@given(st.sampled_from(list(ACTIVATIONS)[1:]), st.booleans(), PRECISIONS)
def test_flat_activation(activation, is_shared, precision):
    text = f"""(float[N,8] x) => (float[A,B,C,D] y) {{
        g = Gemm(x, w, b)  c = Reshape(g, pixel)  {ACTIVATIONS[activation]}
        y = Sub(a, {"c" if is_shared else "map"}) }}"""
    weights = dict(w=random(8, 4), b=random(4), map=random(4, 3, 3), pixel=[0, 4, 1, 1], half=0.5)
    result = rewritten("flat-activation", text, random(3, 8), precision, **weights)
    (reshape,) = (node for node in result.graph if node.op_type == "Reshape")
    assert (reshape.inputs[0].producer().op_type == "Gemm") == is_shared


@given(
    st.sampled_from([32, 64, 72, 80]),
    st.lists(st.integers(3, 5), min_size=1, max_size=3),
    st.sampled_from([1e-5, 0.5]),
    PRECISIONS,
)
def test_instance_norm(channels, sizes, epsilon, precision):
    axes = ",".join("DHW"[: len(sizes)])
    text = f"""(float[N,{channels},{axes}] x) => (float[N,{channels},{axes}] y) {{
        y = InstanceNormalization<epsilon={epsilon}>(x, gain, shift) }}"""
    weights = dict(gain=random(channels), shift=1 + random(channels))
    result = rewritten("instance-norm", text, random(2, channels, *sizes), precision, **weights)
    assert count(result, "Shape") == (channels in (64, 80) and precision[0] != "fp32")


GROUP_NORM = """r = Reshape(x, groups)  i = InstanceNormalization(r, ones, zeros)  s = Shape(x)
    n = Reshape(i, s)  m = Mul(n, gain)  y = Add(m, shift)"""


def group_norm_weights(channels, groups):
    ones, column = np.ones(groups, np.float32), (channels, *[1] * 2)
    weights = dict(ones=ones, zeros=0 * ones, gain=random(*column), shift=1 + random(*column))
    return weights | dict(groups=[0, groups, -1])


@pytest.mark.parametrize("channels", [64, 128])
def test_the_instance_norm_within_a_group_norm_stays(channels):
    text = f"(float[N,{channels},4,4] x) => (float[A,B,C,D] y) {{ {GROUP_NORM} }}"
    x, weights = random(2, channels, 4, 4), group_norm_weights(channels, 64)
    assert count(rewritten("instance-norm", text, x, ("fp16", 5e-3), **weights), "Reshape") == 2


@given(st.sampled_from([2, 6, 16]), st.sampled_from([1, 2]), pairs(2, 6), st.sampled_from(["N", 2]))
def test_one_group(channels, groups, sizes, batch):
    x, weights = random(2, channels, *sizes), group_norm_weights(channels, groups)
    x[1] *= 5
    assert len(rewritten_nodes("one-group", GROUP_NORM, x, batch, **weights)) == (groups == 1)
