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
