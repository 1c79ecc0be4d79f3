"""The rules that let TensorRT's attention kernel read its projections in place."""

import models
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import rewriting
from hypothesis import given
from hypothesis import strategies as st
from models import random

from trtsmith.graph.tidy import tidy
from trtsmith.passes.rewrites import apply_rewrites
from trtsmith.runtime.onnxruntime.runner import OnnxRunner

RULES = dict.fromkeys(["plain-transpose", "late-scale", "unbiased-attention"])
MOVES = {  # From the normalised rows `n` to `m`, and whether that only moves whole rows.
    "m = Identity(n)": True,
    "p = Slice(n, one, end, one)  r = Slice(n, zero, one, one)  m = Concat<axis=1>(p, r)": True,
    "p = Transpose<perm=[1,0,2]>(n)  m = Transpose<perm=[1,0,2]>(p)": True,
    "m = Pad(n, no_margin)": True,
    "p = Pad(n, margin)  m = Slice(p, one, end, one)": False,
    "m = Gather<axis=2>(n, backwards)": False,
    "p = Slice(n, one, end, one)  r = Slice(x, zero, one, one)  m = Concat<axis=1>(p, r)": False,
}
PROJECTIONS = (
    "{0}0 = MatMul(m, w{0})  {0}1 = Add({0}0, b{0})",
    "{0}0 = MatMul(m, w{0})  {0}1 = Add(b{0}, {0}0)",
    "{0}1 = MatMul(m, w{0})",
    "{0}0 = Reshape(m, flat)  {0}1 = Gemm<transB=1>({0}0, w{0}, b{0})",
)


def block(move="m = Identity(n)", projection=PROJECTIONS[0], rest="x", tokens="6", shift=", beta"):
    """Spell one layer as PyTorch exports it."""
    heads = " ".join(
        f"{projection.format(n)}  {n}2 = Reshape({n}1, heads)  {n} = Transpose<perm=[0,2,1,3]>({n}2)"
        for n in "qkv"
    )
    text = f"""(float[N,{tokens},16] x) => (float[N,{tokens},16] y) {{
        whole = Shape(x)  leading = Slice(whole, zero, two)  heads = Concat<axis=0>(leading, split)
        n = LayerNormalization(x, gamma{shift})  {move}  {heads}
        own = Shape(k)  ahead = Slice(own, zero, two)  rows = Slice(own, two, three)  width = Slice(own, three, end)
        as_three = Concat<axis=0>(free, rows, width)  as_four = Concat<axis=0>(ahead, width, rows)
        k3 = Reshape(k, as_three)  k4 = Transpose<perm=[0,2,1]>(k3)  k5 = Reshape(k4, as_four)
        a = Mul(q, root)  b = Mul(k5, root)  scores = MatMul(a, b)  shares = Softmax(scores)
        mixed = MatMul(shares, v)  joined = Transpose<perm=[0,2,1,3]>(mixed)  o = Reshape(joined, whole)
        y = Add(o, {rest})
    }}"""
    weights = {f"w{n}": random(16, 16, seed=ord(n), scale=0.25) for n in "qkv"}
    weights |= {f"b{n}": random(16, seed=ord(n)) for n in "qkv"}
    sizes = dict(zero=[0], one=[1], two=[2], three=[3], end=[99], free=[-1], split=[2, 8])
    sizes |= dict(flat=[-1, 16], no_margin=[0] * 6, margin=[0, 0, 0, 0, 1, 0])
    others = dict(gamma=1 + random(16, scale=0.3), beta=random(16, seed=1), root=np.float32(0.6))
    return tidy(models.graph(text, backwards=[*range(15, -1, -1)], **weights, **sizes, **others))


def rewritten(model):
    result, changed = apply_rewrites(model, RULES)
    onnx.checker.check_model(ir.to_proto(result), full_check=True)
    for x in (random(2, 6, 16), 20 + random(3, 6, 16)):
        before, after = (OnnxRunner(each, literal=True)(x)["y"] for each in (model, result))
        np.testing.assert_allclose(after, before, atol=2e-4)
    return result, changed


@given(
    st.sampled_from(list(MOVES)),
    st.sampled_from(PROJECTIONS),
    st.sampled_from("xnm"),
    st.sampled_from(["6", "T"]),
    st.sampled_from([", beta", ""]),
)
def test_the_function_stays_and_only_moved_rows_lose_their_bias(move, how, rest, tokens, shift):
    changed = rewritten(block(move, how, rest, tokens, shift))[1]
    assert {"plain-transpose", "late-scale"} <= changed.keys()
    if rest != "m":
        assert ("unbiased-attention" in changed) == (MOVES[move] and ("b{" in how or bool(shift)))


@pytest.mark.parametrize("rest", "xn")
def test_nothing_is_left_between_the_projections_and_the_scores(rest):
    (softmax,) = (n for n in rewritten(block(rest=rest))[0].graph if n.op_type == "Softmax")
    (scale,) = softmax.predecessors()
    reached, kinds = list(scale.inputs[0].producer().inputs), set()
    for node in (value.producer() for value in reached):
        kinds.add(node.op_type)
        reached += node.inputs[:1] if node.op_type != "LayerNormalization" else ()
    assert kinds == {"Transpose", "Reshape", "MatMul", "LayerNormalization"}


SCALINGS = st.sampled_from(["Identity({})", "Mul({}, half)", "Mul(half, {})", "Div({}, three)"])


@given(SCALINGS, SCALINGS | st.just("Div(three, {})"), st.sampled_from("qx"))
def test_queries_that_another_product_reads_take_the_scale(of_queries, of_keys, other):
    text = f"""(float[N,6,16] x) => (float[N,6,6] y) {{
        q = Tanh(x)  e = Sigmoid(x)  k = Transpose<perm=[0,2,1]>(e)  bias = MatMul({other}, w)
        a = {of_queries.format("q")}  b = {of_keys.format("k")}
        scores = MatMul(a, b)  both = Add(scores, bias)  y = Softmax(both)
    }}"""
    numbers = dict(half=np.float32(0.5), three=np.float32(3))
    result, changed = rewritten(tidy(models.graph(text, w=random(16, 6), **numbers)))
    (both,) = (node for node in result.graph if node.op_type == "Add")
    if of_queries != "Identity({})" or of_keys not in ("Identity({})", "Div(three, {})"):
        last = both.inputs[0].producer()
        assert last.op_type == ("MatMul" if other == "q" else "Mul")
        assert other == "x" or last.inputs[0].producer().op_type in ("Mul", "Div")
    else:
        assert not changed


def test_other_products_and_reshapes_are_left_alone():
    text = """(float[N,4,16] x) => (float[N,4,16] y) {
        n = LayerNormalization(x, gamma, gamma)  a = MatMul(n, w)  b = Add(a, gamma)  c = Mul(b, half)
        d = Reshape(c, three)  e = Transpose<perm=[0,2,1]>(d)  f = Reshape(e, back)  g = Relu(f)  y = MatMul(g, w)
    }"""
    sizes = dict(three=[-1, 8, 8], back=[-1, 4, 16], half=np.float32(0.5))
    model = tidy(models.graph(text, gamma=random(16), w=random(16, 16), **sizes))
    assert apply_rewrites(model, RULES)[1] == {}


def test_weights_from_a_direction_and_a_length_become_constants():
    text = """(float[N,64,9] x) => (float[N,64,1] y) {
        size = ReduceL2<axes=[1,2]>(v)  gain = Div(g, size)  w = Mul(v, gain)  y = Conv(x, w)
    }"""
    model = tidy(models.graph(text, v=random(64, 64, 9), g=random(64, 1, 1)))
    assert [node.op_type for node in model.graph] == ["Conv"]


@pytest.mark.parametrize("more", ["z = Identity(x)", "z = MatMul(x, w)"])
def test_a_projection_stays_if_its_product_is_an_output_or_its_weights_are_shared(more):
    other = "z" if "w" in more else "p"
    text = f"""(float[2,5,16] x) => (float[2,5,5] y, float[2,5,16] {other}) {{
        n = LayerNormalization(x, gamma)  p = MatMul(n, w)  q = Add(p, bias)
        k = Transpose<perm=[0,2,1]>(q)  y = MatMul(q, k)  {more}
    }}"""
    model = tidy(models.graph(text, gamma=random(16), w=random(16, 16), bias=random(16)))
    assert apply_rewrites(model, RULES)[1] == {}


def test_a_long_recurrence_is_not_searched_for_attention():
    steps = " ".join(
        f"p{n} = MatMul(x, w)  s{n} = Add(h{n}, p{n})  h{n + 1} = Where(m, s{n}, h{n})"
        for n in range(100)
    )
    text = f"(float[2,8] x, float[2,8] h0, bool[2,1] m) => (float[2,8] h100) {{ {steps} }}"
    assert apply_rewrites(tidy(models.graph(text, w=random(8, 8))), RULES)[1] == {}


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_scale_ahead_of_the_split_into_heads_moves_to_the_scores(is_shared):
    text = f"""(float[N,6,8] x) => (float[N,2,6,C] y) {{
        m = Mul(x, scale)  r = Reshape(m, heads)  q = Transpose<perm=[0,2,1,3]>(r)
        h = Reshape(x, heads)  k = Transpose<perm=[0,2,3,1]>(h)
        s = MatMul(q, k)  p = Softmax(s)  y = {"MatMul(p, q)" if is_shared else "Relu(p)"}
    }}"""
    numbers = dict(scale=0.125, heads=[0, 6, 2, 4])
    result = rewriting.rewritten("late-scale", text, random(3, 6, 8), ("fp32", 1e-5), **numbers)
    (scale,) = (node for node in result.graph if node.op_type == "Mul")
    assert [node.op_type for node in scale.successors()] == ["Reshape" if is_shared else "Softmax"]


def attention(rule, heads, queries, width, steps, precision):
    shapes = dict(q=(heads, queries, width), k=(heads, width, 5), v=(heads, 5, width))
    listed = ", ".join(f"float[N,{','.join(map(str, s))}] {name}" for name, s in shapes.items())
    text = f"({listed}) => (float[N,H,T,D] y) {{ s = MatMul(q, k)  {steps}  y = MatMul(p, v) }}"
    inputs = {name: 0.3 * random(2, *s, seed=ord(name)) for name, s in shapes.items()}
    arrays = dict(scale=0.5, zero=0.0, bias=random(queries, 5))
    return rewriting.rewritten(rule, text, inputs, precision, **arrays)


STEPS = {  # From the scores to the shares, and whether they treat all queries alike.
    "p = Softmax(s)": True,
    "t = Mul(s, scale)  p = Softmax<axis=3>(t)": True,
    "t = Add(s, bias)  p = Softmax(t)": False,
    "p = Softmax<axis=2>(s)": False,
    "t = Softmax(s)  n = IsNaN(t)  p = Where(n, zero, t)": False,
}


@pytest.mark.parametrize("steps", STEPS)
@given(st.integers(1, 2), st.sampled_from([256, 257, 8]), rewriting.PRECISIONS)
def test_a_single_head_becomes_two(steps, heads, queries, precision):
    result = attention("single-head", heads, queries, 8, steps, precision)
    applies = STEPS[steps] and (heads, queries) == (1, 256) and precision[0] != "fp32"
    assert rewriting.count(result, "Expand") == 2 * applies


@pytest.mark.parametrize("steps", STEPS)
@given(st.sampled_from([128, 256]), rewriting.PRECISIONS)
def test_wide_heads_are_kept_from_fusing(steps, width, precision):
    result = attention("wide-heads", 2, 3, width, steps, precision)
    assert rewriting.count(result, "Neg") == 2 * (width == 256 and precision[0] != "fp32")


@given(st.sampled_from([1, 2]), st.sampled_from([1, 2]), st.sampled_from([1, 3]))
def test_wide_heads_of_a_group_share_their_product(groups, axis, rows):
    kind = f"float[N,{groups},5,200]"
    repeats = "u{0} = Unsqueeze({0}, axis)  e{0} = Expand(u{0}, times)  r{0} = Reshape(e{0}, heads)"
    text = f"""(float[{rows},{3 * groups},4,200] q, {kind} k, {kind} v) => (float[B,H,4,200] y) {{
        {repeats.format("k")}  {repeats.format("v")}  t = Transpose<perm=[0,1,3,2]>(rk)
        s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, rv)
    }}"""
    arrays = dict(
        axis=[axis], times=np.where(np.arange(5) == axis, 3, 1), heads=[0, 3 * groups, 5, 200]
    )
    inputs = {name: 0.3 * random(3, groups, 5, 200, seed=ord(name)) for name in "kv"}
    inputs["q"] = 0.3 * random(rows, 3 * groups, 4, 200)
    result = rewriting.rewritten("wide-heads", text, inputs, ("fp16", 5e-3), **arrays)
    assert rewriting.count(result, "Expand") == (0 if axis == 2 else 2)


@given(st.integers(1, 3), st.integers(1, 3))
def test_the_keys_of_grouped_heads_get_a_plain_transpose(batch, groups):
    text = f"""(float[{batch},{groups},2,5,4] k) => (float[{batch},{2 * groups},4,5] y) {{
        f = Reshape(k, flat)  t = Transpose<perm=[0,2,1]>(f)  y = Reshape(t, heads)
    }}"""
    shapes = dict(flat=[-1, 5, 4], heads=[batch, 2 * groups, 4, 5])
    keys = random(batch, groups, 2, 5, 4)
    result = rewriting.rewritten("plain-transpose", text, keys, ("fp32", 0), **shapes)
    assert [node.op_type for node in result.graph] == ["Reshape", "Transpose"]
