"""The rules that keep the channels last, between convolutions and other layers."""

import models
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import random
from rewriting import PRECISIONS, count, pairs, rewritten, rewritten_nodes

from trtsmith.formats.recipe import Recipe
from trtsmith.formats.records import Types, Workaround
from trtsmith.graph.tidy import tidy
from trtsmith.passes.graphs import Graphs
from trtsmith.passes.rewrites import default_rewrites
from trtsmith.passes.workarounds.sums import layers_in, with_every_product

FP16 = "fp16", 5e-3
GELUS = {  # From `u` to `a`, and whether a convolution takes it.
    'a = Gelu<approximate="tanh">(u)': True,
    """c = Pow(u, three)  k = Mul(c, cubic)  i = Add(u, k)  s = Mul(i, slope)  t = Tanh(s)
       o = Add(t, one)  h = Mul(half, u)  a = Mul(h, o)""": True,
    "a = Gelu(u)": False,
    "a = Tanh(u)": False,
    'g = Gelu<approximate="tanh">(u)  a = Mul(g, b)': False,
    'g = Gelu<approximate="tanh">(u)  r = Relu(u)  a = Sub(g, r)': False,
}


@given(st.sampled_from(list(GELUS)), st.sampled_from([(5,), (1,), (2, 3), ()]), st.booleans())
def test_gelu_convolution(gelu, sizes, bias):
    axes = ",".join(["N", *(str(n) if n == 1 else f"S{n}" for n in sizes), "8"])
    text = f"""(float[{axes}] x) => (float[{axes}] y) {{
        p = MatMul(x, up)  u = {"Add(b, p)" if bias else "Identity(p)"}  {gelu}  y = MatMul(a, down)
    }}"""
    weights = dict(up=random(8, 16, scale=0.4), b=random(16), down=random(16, 8))
    weights |= dict(three=3.0, cubic=0.044715, slope=0.79788, one=1.0, half=0.5, opset=20)
    x = random(2, *sizes, 8)
    assert not count(rewritten("gelu-convolution", text, x, ("fp32", 1e-5), **weights), "Conv")
    result = rewritten("gelu-convolution", text, x, FP16, **weights)
    assert count(result, "Conv") == (GELUS[gelu] and sizes not in ((), (1,)))


@given(st.sampled_from(list(GELUS)), pairs(1, 4), st.booleans())
def test_map_gelu(gelu, sizes, is_turned_first):
    height, width = sizes
    moves = "f = Reshape(m, flat)  u = Transpose<perm=[0,2,1]>(f)"
    if is_turned_first:
        moves = "f = Transpose<perm=[0,2,3,1]>(m)  u = Reshape(f, tokens)"
    text = f"""(float[N,8,{height},{width}] x) => (float[N,{height * width},8] y) {{
        m = Conv(x, up)  {moves}  {gelu}  y = MatMul(a, down)
    }}"""
    weights = dict(up=random(16, 8, 1, 1, scale=0.4), b=random(16), down=random(16, 8), opset=20)
    weights |= dict(three=3.0, cubic=0.044715, slope=0.79788, one=1.0, half=0.5)
    weights |= dict(flat=[0, 16, height * width], tokens=[0, height * width, 16])
    result = rewritten("map-gelu", text, random(2, 8, *sizes), FP16, **weights)
    bent = next(node for node in result.graph if node.op_type in ("Gelu", "Tanh"))
    assert len(bent.outputs[0].shape) == 3 + GELUS[gelu]


@given(st.sampled_from([8, 16]), st.booleans(), st.booleans(), pairs(1, 4), PRECISIONS)
def test_map_product(width, bias, is_read, sizes, precision):
    tokens = f"float[N,{sizes[0] * sizes[1]},{{}}]".format
    more = f", {tokens(width)} u" * is_read
    text = f"""({tokens(8)} x) => (float[N,4,H,W] y {more}) {{
        p = MatMul(x, up)  u = {"Add(b, p)" if bias else "Identity(p)"}  r = Reshape(u, shape)
        m = Transpose<perm=[0,3,1,2]>(r)  y = Conv(m, w)
    }}"""
    weights = dict(up=random(8, width), b=random(width), w=random(4, width, 1, 1))
    x = random(2, sizes[0] * sizes[1], 8)
    result = rewritten("map-product", text, x, precision, shape=[0, *sizes, width], **weights)
    assert count(result, "MatMul") == (is_read or width == 8)


STREAMS = {  # From the tokens `t` to `a`, and whether its sums are of a residual stream.
    "n = LayerNormalization(t, b, b)  p = MatMul(n, w)  u = Add(p, b)  a = Add(t, u)": True,
    "p = MatMul(t, w)  n = LayerNormalization(p, b)  m = Mul(b, n)  s = Add(m, t)  a = Add(s, p)": True,
    "p = MatMul(t, w)  a = Add(t, p)": True,
    "m = ReduceMax<axes=[1]>(t)  s = Add(t, m)  n = LayerNormalization(s, b)  a = Add(n, s)": True,
    "r = Relu(t)  a = Add(t, r)": False,
    "p = MatMul(t, w)  u = Add(p, b)  a = LayerNormalization(u, b)": False,
}


@given(st.sampled_from(list(STREAMS)), st.sampled_from([(5,), (2, 3), (3, 1)]), PRECISIONS)
def test_flat_rows(stream, sizes, precision):
    rank = len(sizes) + 2
    text = f"""(float[N,8,{",".join(map(str, sizes)) if rank == 4 else "S"}] x)
        => (float[{",".join("ABCD"[:rank])}] a) {{
        c = Conv(x, k)  t = Transpose<perm={[0, *range(2, rank), 1]}>(c)  {stream}
    }}"""
    weights = dict(k=random(8, 8, *[1] * len(sizes), scale=0.3), w=random(8, 8, scale=0.3))
    result = rewritten("flat-rows", text, random(2, 8, *sizes), precision, b=random(8), **weights)
    last = result.graph[-1 if precision[0] == "fp32" else -2]
    assert (last.op_type in ("Reshape", "Squeeze")) == STREAMS[stream]
    assert not STREAMS[stream] or last.inputs[0].shape[1] == 1


@given(
    st.sampled_from(["Shape(x)", "Identity(fixed)", "Identity(larger)"]),
    st.sampled_from(["Div(x, e)", "Mul(e, x)"]),
    st.sampled_from(["N", "2"]),
    PRECISIONS,
)
def test_late_broadcast(sizes, reader, batch, precision):
    text = f"""(float[{batch},3,8] x) => (float[{"A," * ("larger" in sizes)}B,3,8] y) {{
        n = ReduceL2<axes=[-1]>(x)  s = {sizes}  e = Expand(n, s)  y = {reader}
    }}"""
    shapes = dict(fixed=[2, 3, 8], larger=[4, 2, 3, 8])
    result = rewritten("late-broadcast", text, random(2, 3, 8), precision, **shapes)
    (expand,) = (node for node in result.graph if node.op_type == "Expand")
    assert (expand.predecessors()[0].op_type in ("Div", "Mul")) == ("larger" not in sizes)


def test_flat_rows_leave_a_norm_whose_mean_is_an_output():
    text = """(float[N,8,2,3] x) => (float[N,2,3,8] y, float[N,2,3,1] m) {
        c = Conv(x, k)  t = Transpose<perm=[0,2,3,1]>(c)  r = Relu(t)  s = Add(t, r)
        y, m = LayerNormalization(s, b, b)
    }"""
    weights = dict(k=random(8, 8, 1, 1), b=random(8))
    result = rewritten("flat-rows", text, random(2, 8, 2, 3), ("fp32", 1e-5), **weights)
    assert count(result, "LayerNormalization") == 1


@given(st.sampled_from(list(STREAMS)), pairs(1, 4), PRECISIONS)
def test_flat_maps(stream, sizes, precision):
    text = f"""(float[N,8,{sizes[0]},{sizes[1]}] x) => (float[A,B,C,D] a) {{
        c = Conv(x, k)  e = Relu(c)  t = Transpose<perm=[0,2,3,1]>(e)  {stream}
    }}"""
    weights = dict(k=random(8, 8, 1, 1, scale=0.3), w=random(8, 8, scale=0.3), b=random(8))
    result = rewritten("flat-maps", text, random(2, 8, *sizes), precision, **weights)
    (turned,) = (node.outputs[0] for node in result.graph if node.op_type == "Transpose")
    enters = any(each in stream for each in ("Add(t,", "Add(m, t)"))
    assert turned.shape[1] == (1 if enters else sizes[0])


def test_sums_in_fp32_reach_a_product_that_would_be_a_convolution():
    text = "(float[N,4,8] x) => (float[N,4,8] y) { p = MatMul(x, w)  y = Gelu(p) }"
    graphs = Graphs(tidy(models.graph(text, 20, w=random(8, 8))))
    recipe = Recipe(Types("fp16"), rewrites=default_rewrites(None))
    assert count(graphs.final(recipe)[0], "Conv") == 1
    sums = Workaround("sum-in-fp32", layers_in(graphs.final(with_every_product(recipe))[0]), "")
    graph, applied = graphs.final(
        Recipe(recipe.types, rewrites=recipe.rewrites, workarounds=(sums,))
    )
    assert not count(graph, "Conv") and applied.workarounds[0].nodes == ("p_node",)


@given(
    st.sampled_from([(16, 16), (14, 14), (28, 28), (112, 56), (17, 19), (3, 347), (1, 1031)]),
    st.sampled_from(["GlobalAveragePool", "ReduceMean<axes=[2,3], keepdims=0>"]),
    st.sampled_from([0, 3e4]),
    PRECISIONS,
)
def test_mean_by_product_also_where_the_sum_would_overflow(sizes, mean, offset, precision):
    axes = "N,C" if "keepdims" in mean else "N,C,H,W"
    text = f"(float[N,8,{sizes[0]},{sizes[1]}] x) => (float[{axes}] y) {{ y = {mean}(x) }}"
    x = offset + np.arange(16, dtype=np.float32).reshape(2, 8, 1, 1) + random(2, 8, *sizes)
    result = rewritten("mean-by-product", text, x, precision)
    fits = sizes not in ((14, 14), (1, 1031)) and precision[0] != "fp32"
    assert count(result, "MatMul") == fits


def test_a_small_map_that_is_concatenated_takes_its_mean_by_product():
    text = """(float[N,4,7,7] x) => (float[N,8,1,1] y) {
        r = Relu(x)  c = Concat<axis=1>(x, r)  y = GlobalAveragePool(c)
    }"""
    assert count(rewritten("mean-by-product", text, 1 + random(3, 4, 7, 7), FP16), "MatMul") == 1


NORMED = {  # From `x` to the map `m`, and whether the norm is spelled out.
    "t = Transpose<perm=[0,2,3,1]>(x)  n = {}(t, g, b)  m = Transpose<perm=[0,3,1,2]>(n)": True,
    "t = Transpose<perm=[0,3,2,1]>(x)  n = {}(t, g)  m = Transpose<perm=[0,3,1,2]>(n)": True,
    "t = Reshape(x, tokens)  n = {}(t, g, b)  r = Reshape(n, last)"
    "  m = Transpose<perm=[0,3,1,2]>(r)": True,
    "t = Reshape(x, tokens)  n = {}(t, g, b)  r = Unsqueeze(n, second)"
    "  m = Transpose<perm=[0,3,1,2]>(r)": True,
    "t = Reshape(x, last)  n = {}(t, g, b)  u = Transpose<perm=[0,3,1,2]>(n)  m = Tanh(u)": True,
    "t = Reshape(x, last)  n = {}(t, g, b)  u = Transpose<perm=[0,3,1,2]>(n)  m = Softmax(u)": False,
    "n = {}(x, columns)  r = Reshape(n, last)  m = Transpose<perm=[0,3,1,2]>(r)": False,
    "t = Reshape(x, last)  n = {}(t, g, b)  m = Transpose<perm=[0,3,2,1]>(n)": False,
}


@given(st.sampled_from(list(NORMED)), st.sampled_from([17, 18]), PRECISIONS)
def test_channel_norm(steps, opset, precision):
    body = steps.format("LayerNormalization<epsilon=0.3>")
    text = f"(float[N,6,4,5] x) => (float[N,C,H,W] y) {{ {body}  y = Conv(m, w) }}"
    weights = dict(g=random(6), b=random(6, seed=1), columns=random(5), w=random(3, 6, 1, 1))
    weights |= dict(tokens=[0, 20, 6], last=[0, 4, 5, 6], second=[1], opset=opset)
    result = rewritten("channel-norm", text, 2 + random(2, 6, 4, 5), precision, **weights)
    assert count(result, "LayerNormalization") == (not NORMED[steps])


@settings(max_examples=12)
@given(st.sampled_from(["Add", "Mul"]), st.integers(1, 5), PRECISIONS)
def test_channel_norm_serves_a_residual_sum_too(reader, tokens, precision):
    text = f"""(float[N,T,6] x) => (float[N,3,1,T] y, float[N,T,6] z) {{
        n = LayerNormalization(x, g, b)  z = {reader}(n, x)  u = Unsqueeze(n, second)
        m = Transpose<perm=[0,3,1,2]>(u)  y = Conv(m, w)
    }}"""
    weights = dict(g=random(6), b=random(6, seed=1), w=random(3, 6, 1, 1), second=[1])
    result = rewritten("channel-norm", text, random(2, tokens, 6), precision, **weights)
    assert count(result, "LayerNormalization") == (reader != "Add")


@given(st.integers(2, 5), pairs(1, 4))
def test_token_maps(channels, sizes):
    body = """f = Reshape(x, flat)  t = Transpose<perm=[0,2,1]>(f)  m = MatMul(t, w)
              b = Transpose<perm=[0,2,1]>(m)  y = Reshape(b, whole)"""
    shapes = dict(flat=[0, channels, sizes[0] * sizes[1]], whole=[0, 7, *sizes[::-1]])
    x = random(2, channels, *sizes)
    assert len(rewritten_nodes("token-maps", body, x, w=random(channels, 7), **shapes)) == 2


@pytest.mark.parametrize("flat", [[0, 2, 36], [0, 12, 6]])
def test_token_maps_leave_a_reshape_that_splits_the_channels(flat):
    text = """(float[N,6,3,4] x) => (float[N,T,C] y) {
        f = Reshape(x, flat)  y = Transpose<perm=[0,2,1]>(f)
    }"""
    result = rewritten("token-maps", text, random(2, 6, 3, 4), ("fp32", 0), flat=flat)
    assert [node.op_type for node in result.graph] == ["Reshape", "Transpose"]


FLAT_PRODUCTS = {  # And whether each is a plain one.
    "MatMul(f, w)": True,
    "Gemm(f, w)": True,
    "Gemm<alpha=1.0, transB=0>(f, w, b)": True,
    "Gemm<transB=1>(f, w, b)": False,
    "Gemm<beta=0.5>(f, w, b)": False,
}


@given(
    st.sampled_from(list(FLAT_PRODUCTS)),
    st.sampled_from(["1", "3", "T"]),
    st.booleans(),
    PRECISIONS,
)
def test_unflattened_product(product, tokens, is_restored, precision):
    text = f"""(float[N,{tokens},8] x) => (float[A,B,8] y) {{
        f = Reshape(x, rows)  p = {product}  s = Shape(x)  t = Gather(s, order)  y = Reshape(p, t)
    }}"""
    weights = dict(
        w=random(8, 8), b=random(8), rows=[-1, 8], order=[0, 1, 2] if is_restored else [1, 0, 2]
    )
    x = random(2, int(tokens.replace("T", "5")), 8)
    result = rewritten("unflattened-product", text, x, precision, **weights)
    assert (not count(result, "Reshape")) == (
        FLAT_PRODUCTS[product] and is_restored and tokens != "1"
    )
