"""A source in 16 bits is judged by what it computes in FP32, and guarded like any other."""

import models
import numpy as np
import onnx
import pytest
from models import random

import trtsmith

NORM = """({0}[4,16] x) => ({0}[4,16] y) {{
    m = MatMul(x, w)  s = Mul(m, m)  v = ReduceMean<axes=[-1]>(s)  r = Sqrt(v)  y = Div(m, r) }}"""
WEIGHT = random(16, 16, scale=80).astype(np.float16)


def casts(path):
    return sum(node.op_type == "Cast" for node in onnx.load(path).graph.node)


def test_an_overflow_in_the_source_is_mended_as_in_its_fp32_twin():
    half = models.save(NORM.format("float16"), "half.onnx", w=WEIGHT)
    twin = models.save(NORM.format("float"), "twin.onnx", w=WEIGHT.astype(np.float32))
    result = trtsmith.build(half, "m.engine", save_onnx="given.onnx")
    assert [repair.name for repair in result.repairs] == ["narrow-floats"]
    assert {spec.dtype for spec in result.inputs + result.outputs} == {"float16"}
    assert result.mix.kept_wide == trtsmith.export(twin, "m.onnx", precision="fp16").mix.kept_wide
    assert casts("given.onnx") == 2  # Into the norm, and out of it.
    x = random(4, 16).astype(np.float16)
    expected = models.reference(twin, x=x.astype(np.float32))["y"]
    assert models.error(trtsmith.load("given.onnx")(x)["y"], expected) < 2e-3
    assert models.error(trtsmith.load(half)(x)["y"], expected) > 0.5
    assert not trtsmith.verify(half, half).passed


@pytest.mark.parametrize(("kind", "precision"), [("float16", "fp16"), ("bfloat16", "bf16")])
def test_a_harmless_source_ends_with_no_casts(kind, precision):
    code = onnx.TensorProto.DataType.Value(kind.upper())
    text = f"""({kind}[4,16] x, int64[4] ids) => ({kind}[4,16] y, {kind}[4,16] a, {kind}[4,16] e) {{
        k = Cast<to={code}>(w)  a = MatMul(x, k)  y = Relu(a)  e = Gather(k, ids) }}"""
    result = trtsmith.export(models.save(text, w=random(16, 16)), "m.onnx", precision=precision)
    onnx.checker.check_model("m.onnx", full_check=True)
    assert (casts("m.onnx"), result.mix.narrow_share) == (0, 1)
    assert [spec.name for spec in result.outputs] == ["y", "a", "e"]


def test_branches_and_sequences_are_widened_too():
    text = """(float16[4] x, bool c) => (float16[4] y) {
        k = Constant<value_float = 300.0>()  h = CastLike(k, x)  a = Mul(x, h)  b = Mul(a, h)
        q = SequenceConstruct(b, a)  t = SequenceAt(q, first)
        y = If(c) <then_branch = f() => (float16[4] p) { u = Div(t, h)  p = Div(u, h) },
                   else_branch = g() => (float16[4] r) { r = Neg(x) }> }"""
    trtsmith.export(models.save(text, first=0), "m.onnx")
    x = np.float16([1, 2, 3, 4])
    assert trtsmith.load("m.onnx")({"x": x, "c": True})["y"].tolist() == x.tolist()


def test_quantisation_with_fp16_scales_builds():
    text = """(float16[32,32] x) => (float16[32,32] y) {
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
        w = DequantizeLinear(stored, s, z)  y = MatMul(d, w) }"""
    stored = np.random.default_rng(0).integers(-127, 128, (32, 32), np.int8)
    source = models.save(text, opset=19, s=np.float16(0.03), z=np.int8(0), stored=stored)
    result = trtsmith.build(source, "m.engine", targets=["sm86"])
    assert (result.verification.passed, result.mix.kept_wide) == (True, ())
