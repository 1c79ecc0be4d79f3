"""The rule that fills attention's heads up to a multiple of 8."""

import models
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import random

from trtsmith.graph.tidy import tidy
from trtsmith.passes.rewrites import apply_rewrites
from trtsmith.runtime.onnxruntime.runner import OnnxRunner

SPLIT = "{0}2 = Reshape({0}1, heads)  {0} = Transpose<perm=[0,2,1,3]>({0}2)"
PROJECTIONS = [
    *(
        " ".join(f"{how} {SPLIT}".format(n) for n in "qkv")
        for how in (
            "{0}0 = MatMul(x, w{0})  {0}1 = Add({0}0, b{0})",
            "{0}0 = MatMul(x, w{0})  {0}1 = Add(b{0}, {0}0)",
            "{0}1 = MatMul(x, w{0})",
            "{0}0 = Reshape(x, flat)  {0}1 = Gemm<transB=1>({0}0, w{0}, b{0})",
        )
    ),
    """p = MatMul(x, packed)  three = Concat<axis=0>(leading, thrice, split)  r = Reshape(p, three)
    t = Transpose<perm=[2,0,3,1,4]>(r)  q = Gather(t, first)  k = Gather(t, second)
    v1 = Slice(t, two, thrice, zero)  v = Squeeze(v1, zero)""",
]
QUERIES = {  # From `q` to `a`, and whether zeros pass through that unnoticed.
    "a = Identity(q)": True,
    "a = Mul(half, q)": True,
    "n = ReduceL2<axes=[-1]>(q)  a = Div(q, n)": True,
    "n = ReduceL2<axes=[-1]>(q)  s = Concat<axis=0>(ones, size)  e = Expand(n, s)  a = Div(q, e)": True,
    "a = Add(q, half)": False,
    "a = Mul(q, gains)": False,
    "n = ReduceMean<axes=[-1]>(q)  a = Mul(q, n)": False,
    "n = ReduceMax<axes=[-1]>(q)  a = Mul(q, n)": False,
    "a = Gather<axis=3>(q, backwards)": False,
    "a = Softmax(q)": False,
}


def layer(size, projection=PROJECTIONS[0], queries="a = Identity(q)", end="y = MatMul(o, wo)"):
    width = 2 * size
    text = f"""(float[N,5,{width}] x) => (float[N,5,{width}] y) {{
        whole = Shape(x)  leading = Slice(whole, zero, two)  heads = Concat<axis=0>(leading, split)
        {projection}  {queries}  b = Transpose<perm=[0,1,3,2]>(k)  scores = MatMul(a, b)
        scaled = Mul(scores, half)  shares = Softmax(scaled)  mixed = MatMul(shares, v)
        joined = Transpose<perm=[0,2,1,3]>(mixed)  o = Reshape(joined, whole)  {end}
    }}"""
    weights = {f"w{n}": random(width, width, seed=ord(n), scale=0.25) for n in "qkvo"}
    weights |= {f"b{n}": random(width, seed=ord(n)) for n in "qkv"}
    weights |= dict(packed=random(width, 3 * width, scale=0.25), gains=random(size))
    sizes = dict(zero=[0], two=[2], thrice=[3], split=[2, size], flat=[-1, width], size=[size])
    sizes |= dict(ones=[1, 2, 5], first=0, second=1, backwards=[*range(size)][::-1])
    return tidy(models.graph(text, half=np.float32(0.5), **weights, **sizes))


def head_size(model):
    """Rewrite, check that the function stays, and return the size that the heads then have."""
    result, _ = apply_rewrites(model, {"aligned-heads": None, "late-scale": None})
    onnx.checker.check_model(ir.to_proto(result), full_check=True)
    width = model.graph.inputs[0].shape[-1]
    for x in (random(1, 5, width), 3 + random(3, 5, width)):
        before, after = (OnnxRunner(each, literal=True)(x)["y"] for each in (model, result))
        np.testing.assert_allclose(after, before, atol=2e-4)
    (softmax,) = (node for node in result.graph if node.outputs[0].name == "shares")
    return softmax.successors()[0].outputs[0].shape[-1]


@given(st.integers(3, 17), st.sampled_from(PROJECTIONS), st.sampled_from(list(QUERIES)))
def test_the_function_stays_and_heads_grow_only_where_zeros_go_unnoticed(size, projection, queries):
    wanted = -(-size // 8) * 8 if QUERIES[queries] else size
    assert head_size(layer(size, projection, queries)) == wanted


@pytest.mark.parametrize(
    "end",
    [
        "y = Identity(o)",
        "m = MatMul(o, wo)  y = Add(m, o)",
        "m = MatMul(o, wo)  c = Reshape(q2, whole)  y = Add(m, c)",
    ],
)
def test_heads_stay_if_more_than_weights_read_them(end):
    assert head_size(layer(10, end=end)) == 10
