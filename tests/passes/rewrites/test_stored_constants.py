"""The rule that computes at build time what depends on no input."""

import models
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import random

import trtsmith
from trtsmith.graph.io import weight_bytes
from trtsmith.graph.tidy import tidy
from trtsmith.passes.precision.typing import in_precision
from trtsmith.passes.rewrites import apply_rewrites
from trtsmith.runtime.onnxruntime.runner import OnnxRunner

STEPS = (
    "{1} = Transpose({0})",
    "{1} = Sigmoid({0})",
    "{1} = Gather({0}, order)",
    "{1} = GatherND({0}, rows)",
    "{1} = MatMul({0}, table)",
    "{1}r = Gather({0}, first)  {1}e = Expand({1}r, square)  {1} = Sub({0}, {1}e)",
    "{1}z = ConstantOfShape(square)  {1} = ScatterND({1}z, rows, {0})",
    "{1}b = Less({0}, table)  {1} = Where({1}b, {0}, table)",
)


def stored(model):
    return apply_rewrites(model, {"stored-constants": None})


@settings(max_examples=20)
@given(st.lists(st.sampled_from(STEPS), max_size=4), st.sampled_from(["fp32", "fp16", "bf16"]))
def test_only_the_node_that_reads_the_input_is_left(steps, precision):
    body = " ".join(step.format(f"t{n}", f"t{n + 1}") for n, step in enumerate(steps))
    text = f"""(float[N,100,100] x) => (float[N,100,100] y) {{
        t0 = Relu(table)  {body}  y = Add(x, t{len(steps)})
    }}"""
    order = np.random.default_rng(0).permutation(100)
    numbers = dict(order=order, rows=order[:, None], first=[0], square=[100, 100])
    model = in_precision(
        precision, tidy(models.graph(text, table=random(100, 100, scale=0.1), **numbers))
    )
    result, _ = stored(model)
    assert [n.op_type for n in result.graph if n.op_type != "Cast"] == ["Add"]
    x = random(2, 100, 100, scale=0.1) + 0.5
    before, after = (OnnxRunner(m, literal=True)(x)["y"] for m in (model, result))
    assert models.error(after, before) < {"fp32": 1e-6, "fp16": 1e-3, "bf16": 8e-3}[precision]


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize(("length", "left"), [("6", {"Shape", "Gather"}), ("T", {"Range"})])
def test_a_traced_model_s_positions_are_stored_only_for_a_fixed_length(opset, length, left):
    text = f"""(float[N,{length},6] x) => (float[N,{length},6] y) {{
        s = Shape(x)  n = Gather(s, zero)  t = Gather(s, one)  places = Range(zero, t, one)
        rest = Slice(s, from, to)  column = Unsqueeze(places, from)  all = Expand(column, rest)
        odd = Mod(all, two)  p = Cast<to=1>(odd)  scale = Cast<to=1>(n)  q = Mul(x, scale)  y = Add(q, p)
    }}"""
    numbers = {"zero": 0, "one": 1, "two": 2, "from": [1], "to": [3]}
    model = tidy(models.graph(text, opset=opset, **numbers))
    result, _ = stored(model)
    kinds = {node.op_type for node in result.graph}
    assert left <= kinds and ("Mod" in kinds) == (length == "T")
    assert apply_rewrites(model, stored(model)[1])[1] == stored(model)[1]
    for x in (random(1, 6, 6), random(3, 6 if length == "6" else 4, 6)):
        np.testing.assert_array_equal(
            *(OnnxRunner(m, literal=True)(x)["y"] for m in (model, result))
        )


@pytest.mark.parametrize(
    "body",
    [
        "b = Expand(row, square)",
        "b = Add(row, column)",
        "wide = Cast<to=1>(small)  c = Mul(wide, scale)  b = ReduceSum(c)",
        "wide = DequantizeLinear(small, scale)  c = Transpose(wide)  b = ReduceSum(c)",
        "b = RandomUniformLike(row)",
        "b = Transpose(shared)",
    ],
)
def test_broadcasts_and_quantised_weights_do_not_grow_and_noise_stays_noise(body):
    text = f"(float[N,800,800] x) => (float[N,800,800] y) {{ {body}  z = Add(x, shared)  y = Add(z, b) }}"
    numbers = dict(row=random(1, 800), column=random(800, 1), square=[800, 800], scale=0.1)
    numbers |= dict(small=np.ones((200, 200), np.int8), shared=random(800, 800))
    model = tidy(models.graph(text, **numbers))
    result, changed = stored(model)
    assert changed == {} and weight_bytes(result) == weight_bytes(model)


def test_a_normalised_table_is_projected_once_though_the_weights_are_large():
    text = """(float[N,4,800] x) => (float[N,4,800] y) {
        rows = LayerNormalization(table, gain)  keys = MatMul(rows, w)  own = MatMul(x, w)
        y = Add(own, keys)
    }"""
    weights = dict(table=random(4, 800), gain=random(800), w=random(800, 800, scale=0.03))
    model = in_precision("fp16", tidy(models.graph(text, **weights)))
    result, x = stored(model)[0], random(2, 4, 800)
    assert [n.op_type for n in result.graph if n.op_type != "Cast"] == ["MatMul", "Add"]
    before, after = (OnnxRunner(each, literal=True)(x)["y"] for each in (model, result))
    np.testing.assert_allclose(after, before, atol=5e-3)


def test_an_attention_with_a_transposed_bias_is_fused():
    text = """(float[16,49,192] x) => (float[16,6,49,32] y) {
        grown = Exp(table)  rows = Reshape(grown, by_place)  bias = Transpose<perm=[2,0,1]>(rows)
        p = MatMul(x, w)  heads = Reshape(p, split)
        q = Transpose<perm=[0,2,1,3]>(heads)  k = Transpose<perm=[0,2,3,1]>(heads)
        scores = MatMul(q, k)  biased = Add(scores, bias)  shares = Softmax(biased)  y = MatMul(shares, q)
    }"""
    weights = dict(table=random(2401, 6), w=random(192, 192, scale=0.02))
    source = models.save(text, by_place=[49, 49, 6], split=[16, 49, 6, 32], **weights)
    result = trtsmith.build(source, "m.engine", targets=["sm86"])
    assert b"_gemm_mha" in result.path.read_bytes() and "stored-constants" in result.rewrites
