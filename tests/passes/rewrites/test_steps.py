"""The rules for a step that generates one token."""

import models
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import random
from rewriting import PRECISIONS, count, rewritten

from trtsmith.graph.tidy import tidy
from trtsmith.passes.rewrites import apply_rewrites, single_query
from trtsmith.runtime.onnxruntime.runner import OnnxRunner


@given(st.sampled_from([(1,), (1, 1), (1, 1, 1), (2, 1), (1, 3), ()]), PRECISIONS)
def test_products_of_one_row_become_one_sum(leading, precision):
    x, y = (",".join(map(str, [*leading, width])) for width in (24, 16))
    text = f"""(float[{x}] x) => (float[{y}] y, float[{y}] z) {{
        r = Tanh(x)  a = MatMul(r, wa)  b = Relu(a)  z = MatMul(r, wz)  c = Mul(b, z)
        wide = MatMul(c, up)  tied = Transpose(table)  y = MatMul(wide, tied)
    }}"""
    sizes = dict(wa=(24, 16), wz=(24, 16), up=(16, 40), table=(16, 40))
    weights = {name: random(*size, seed=seed) for seed, (name, size) in enumerate(sizes.items())}
    result = rewritten("single-row", text, {"x": random(*leading, 24)}, precision, **weights)
    expected = (0, 3) if set(leading) == {1} else (4, 0)
    assert (count(result, "MatMul"), count(result, "ReduceSum")) == expected


_MEAN = "m = ReduceMean<axes=[-1]>({})  v = Add(m, epsilon)  root = Sqrt(v)"
NORMS = {
    "n = LayerNormalization(r, gain, shift)": True,
    "l = LayerNormalization<epsilon=0.5>(r, gain, shift)  n = Mul(two, l)": True,
    "n = LayerNormalization(r, gain)": True,
    f"s = Pow(r, two) {_MEAN.format('s')} i = Reciprocal(root) l = Mul(r, i) n = Mul(gain, l)": True,
    f"s = Mul(r, r) {_MEAN.format('s')} i = Div(one, root) n = Mul(i, r)": True,
    f"s = Mul(r, r) {_MEAN.format('s')} l = Div(r, root) g = Mul(l, gain) n = Mul(g, two)": True,
    f"s = Mul(x, x) {_MEAN.format('s')} n = Div(r, root)": False,
    f"s = Abs(r) {_MEAN.format('s')} n = Div(r, root)": False,
    f"s = Mul(r, r) {_MEAN.format('s')} i = Div(two, root) n = Mul(i, r)": False,
    f"s = Mul(r, r) {_MEAN.format('s')} n = Mul(r, root)": False,
}


@pytest.mark.parametrize(("norm", "joins"), NORMS.items())
@given(st.sampled_from([24, 384, 1040, 1536]), PRECISIONS)
def test_a_norm_joins_the_sums(norm, joins, width, precision):
    text = f"""(float[1,1,{width}] x) => (float[1,1,8] y, float[1,1,5] z) {{
        r = Add(x, one)  {norm}  y = MatMul(n, wy)  z = MatMul(n, wz)
    }}"""
    sizes = dict(wy=(width, 8), wz=(width, 5), gain=(width,), shift=(width,))
    arrays = {name: random(*size, seed=seed) for seed, (name, size) in enumerate(sizes.items())}
    arrays |= dict(one=np.float32(1), two=np.float32(2), epsilon=np.float32(0.1))
    result = rewritten("single-row", text, {"x": random(1, 1, width)}, precision, **arrays)
    assert count(result, "Expand") == joins and not count(result, "MatMul")


@pytest.mark.parametrize(("row", "weight", "gain"), [(1e4, 30, 1), (1, 300, 300), (1, 1e-3, 1e-3)])
def test_no_size_of_a_normed_row_or_its_weights_leaves_fp16(row, weight, gain):
    text = """(float16[1,16] x) => (float[1,8] y) {
        n = LayerNormalization(x, gain)  sums = MatMul(n, w)  y = Cast<to=1>(sums)
    }"""
    x, w = (row * random(1, 16)).astype(np.float16), (weight * random(16, 8)).astype(np.float16)
    model = tidy(models.graph(text, w=w, gain=np.full(16, gain, np.float16)))
    result = apply_rewrites(model, {"single-row": None})[0]
    result.graph.outputs[0] = next(n for n in result.graph if n.op_type == "Div").outputs[0]
    (found,) = OnnxRunner(result, literal=True)({"x": x}).values()
    centred = x.astype(float) - x.astype(float).mean()
    expected = (gain * centred / centred.std() @ w.astype(float)).T
    assert np.linalg.norm(found - expected) < 2e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("large", [1e3, np.inf])
def test_small_weights_keep_their_precision_beside_large_ones(large):
    text = """(float16[1,16] x) => (float16[1,8] y, float16[1,8] z) {
        n = LayerNormalization(x, gain)  y = MatMul(n, small)  z = MatMul(n, large)
    }"""
    arrays = dict(small=2e-4 * random(16, 8), large=large * random(16, 8), gain=np.ones(16))
    model = tidy(models.graph(text, **{n: a.astype(np.float16) for n, a in arrays.items()}))
    expected, found = (
        OnnxRunner(each, literal=True)(random(1, 16).astype(np.float16))["y"].astype(float)
        for each in (model, apply_rewrites(model, {"single-row": None})[0])
    )
    assert np.linalg.norm(found - expected) < 2e-3 * np.linalg.norm(expected)


@given(st.sampled_from(["Add(r, x)", "Sub(two, r)", "Sigmoid(r)", "Div(r, two)"]), PRECISIONS)
def test_what_follows_sums_is_done_in_their_column(last, precision):
    text = f"""(float[1,1,8] x, float[8,4] terms) => (float[1,1,8] y, float[1,1,8] r) {{
        sums = ReduceSum(terms, last)  row = Reshape(sums, shape)  r = Relu(row)  y = {last}
    }}"""
    arrays = dict(two=np.float32(2), last=np.array([1]), shape=np.array([1, 1, 8]))
    inputs = {"x": random(1, 1, 8), "terms": 1 + random(8, 4)}
    result = rewritten("column-results", text, inputs, precision, **arrays)
    done = [n for n in result.graph if n.op_type in ("Relu", last.partition("(")[0])]
    assert [node.outputs[0].shape for node in done] == [(8, 1)] * 2


def test_a_product_with_no_result_stays():
    model = tidy(
        models.graph("(float[1,8] x) => (float[1,0] y) { y = MatMul(x, w) }", w=random(8, 0))
    )
    assert count(apply_rewrites(model, {"single-row": None})[0], "ReduceSum") == 0


def test_tied_weights_stay_one_tensor():
    text = """(int64[1,1] x) => (float[1,1,3000] y) {
        e = Gather(table, x)  tied = Transpose(table)  y = MatMul(e, tied)
    }"""
    inputs, table = {"x": np.array([[7]])}, random(3000, 200)
    result = rewritten("single-row", text, inputs, ("fp16", 5e-3), table=table)
    assert sum(each.const_value.size > 1000 for each in result.graph.initializers.values()) == 1


@given(
    st.integers(1, 3),
    st.sampled_from([1, 1, 1, 2]),
    st.sampled_from([-1, -1, 3, 1]),
    st.booleans(),
    st.booleans(),
    st.booleans(),
    PRECISIONS,
)
def test_attention_of_one_query_becomes_sums(
    batch, queries, axis, keys_turned, values_turned, is_large, precision
):
    shapes = {"q": (batch, 2, queries, 8), "mask": (batch, 1, 1, 11)}
    shapes["k"] = (batch, 2, 8, 11) if keys_turned else (batch, 2, 11, 8)
    shapes["v"] = (batch, 2, 6, 11) if values_turned else (batch, 2, 11, 6)
    turn, listed = "Transpose<perm=[0,1,3,2]>", (f"float{list(s)} {n}" for n, s in shapes.items())
    text = f"""({", ".join(listed)}) => (float[{batch},2,{queries},6] y) {{
        keys = {"Identity" if keys_turned else turn}(k)  values = {turn if values_turned else "Identity"}(v)
        scores = MatMul(q, keys)  scaled = Mul(scores, scale)  masked = Add(mask, scaled)
        shares = Softmax<axis={axis}>(masked)  y = MatMul(shares, values)
    }}"""
    inputs = {name: random(*shape, seed=ord(name[0])) for name, shape in shapes.items()}
    inputs["mask"] = np.where(np.arange(11) < 7, 0 * inputs["mask"], -np.inf).astype(np.float32)
    if axis == 1:
        inputs["mask"][:] = 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(single_query, "_LARGE", 0 if is_large else 1 << 20)
        result = rewritten("single-query", text, inputs, precision, scale=np.float32(0.35))
    applies = queries == 1 and axis != 1 and (values_turned or not is_large)
    assert count(result, "MatMul") == (0 if applies else 2)


@given(st.integers(1, 2), st.sampled_from([1, 2]), st.sampled_from([3, 600]), PRECISIONS)
def test_repeated_values_are_read_as_they_lie(batch, axis, length, precision):
    shapes = {"q": (batch, 6, 1, 8), "k": (batch, 6, 8, length), "v": (batch, 2, 4, length)}
    listed = ", ".join(f"float{list(shape)} {name}" for name, shape in shapes.items())
    text = f"""({listed}) => (float[{batch},6,1,4] y) {{
        t = Transpose<perm=[0,1,3,2]>(v)  u = Unsqueeze(t, axis)  e = Expand(u, repeats)
        values = Reshape(e, shape)  s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, values)
    }}"""
    repeats = [batch, *((2, 3) if axis == 2 else (3, 2)), length, 4]
    arrays = dict(axis=[axis], repeats=repeats, shape=[batch, 6, length, 4])
    inputs = {name: random(*shape, seed=ord(name)) for name, shape in shapes.items()}
    result = rewritten(
        "single-query", text, inputs, precision, **{n: np.array(a) for n, a in arrays.items()}
    )
    assert not count(result, "MatMul") and count(result, "Softmax") == (axis != 2)
