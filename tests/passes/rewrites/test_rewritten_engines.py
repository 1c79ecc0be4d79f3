"""TensorRT computes the rewritten layers rightly, over a range of shapes."""

import json
from pathlib import Path

import models
import pytest
from models import random

import trtsmith
from trtsmith.passes.rewrites import default_rewrites
from trtsmith.runtime.cuda import find_gpu

ATTENTION = """q = MatMul(x, w)  t = Transpose<perm=[0,1,3,2]>(x)  s = MatMul(q, t)  u = Mul(s, scale)
    p = Softmax(u)  y = MatMul(p, x)"""
SETTINGS = dict(zero=[0], one=[1], two=[2], last=[-1], end=[99], heads=[-1, 16, 2, 32], scale=0.03)
SETTINGS |= dict(whole=[-1, 128, 16, 16], flat=[-1, 128, 256], thirds=[0, 0, 3, 2, 32])
SETTINGS |= dict(row=[0, 1, -1], unit=[1.0], none=[0.0])
SETTINGS |= dict(rows=[-1, 64], halves=[0, 2, -1], units=[1.0, 1.0], nones=[0.0, 0.0])
CASES = {  # By rewrite: the input's range, the layers, and their weights' shapes.
    "gelu-convolution": (
        "1:2:4,1:16:50,64",
        "n = LayerNormalization(x, b)  p = MatMul(n, w)  u = Add(p, b)  a = Gelu(u)  y = MatMul(a, w)",
        dict(w=(64, 64), b=(64,)),
    ),
    "unflattened-product": (
        "1:2:4,1:16:50,64",
        "f = Reshape(x, rows)  p = Gemm(f, w, b)  z = Shape(x)  u = Reshape(p, z)  y = Gelu(u)",
        dict(w=(64, 64), b=(64,)),
    ),
    "channel-norm": (
        "1:2:4,32,4:8:20,4:8:20",
        """t = Transpose<perm=[0,2,3,1]>(x)  n = LayerNormalization(t, b, b)
           m = Transpose<perm=[0,3,1,2]>(n)  y = Conv(m, w)""",
        dict(w=(32, 32, 3, 3), b=(32,)),
    ),
    **dict.fromkeys(
        ("flat-maps", "flat-rows"),
        (
            "1:2:4,32,12,20",
            """c = Conv(x, k)  t = Transpose<perm=[0,2,3,1]>(c)  n = LayerNormalization(t, b, b)
           p = MatMul(n, w)  y = Add(t, p)""",
            dict(k=(32, 32, 1, 1), w=(32, 32), b=(32,)),
        ),
    ),
    "late-broadcast": (
        "1:2:4,16,64",
        "p = MatMul(x, w)  n = ReduceMax(p, last)  s = Shape(p)  e = Expand(n, s)  y = Mul(p, e)",
        dict(w=(64, 64)),
    ),
    "sample-constants": (
        "1:2:4,16,64",
        """s = Shape(x)  e = Expand(b, s)  c = Sigmoid(e)  p = MatMul(x, w)  y = Add(p, c)""",
        dict(w=(64, 64), b=(16, 64)),
    ),
    "idle-mask": (
        "1:2:4,2,1:16:50,64",
        """q = MatMul(x, w)  t = Transpose<perm=[0,1,3,2]>(x)  s = MatMul(q, t)  z = Shape(s)
           m = ConstantOfShape(z)  u = Add(s, m)  p = Softmax(u)  y = MatMul(p, x)""",
        dict(w=(64, 64)),
    ),
    **dict.fromkeys(
        ("three-projections", "tokens-first"),
        (
            "1:2:4,1:16:50,64",
            """n = LayerNormalization(x, b, b)  p = MatMul(n, w)  h = Reshape(p, thirds)
               t = Transpose<perm=[2,0,3,1,4]>(h)  qs, ks, vs = Split<num_outputs=3>(t)
               q = Squeeze(qs, zero)  k = Squeeze(ks, zero)  v = Squeeze(vs, zero)
               kt = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, kt)  a = Softmax(s)
               o = MatMul(a, v)  u = Transpose<perm=[0,2,1,3]>(o)  z = Shape(x)  y = Reshape(u, z)""",
            dict(w=(64, 192), b=(64,)),
        ),
    ),
    "framed-stem": (
        "1:2:4,1,127:4000:9001",
        "y = Conv<strides=[64], pads=[3,5]>(x, w, b)",
        dict(w=(32, 1, 127), b=(32,)),
    ),
    "rotary-halves": (
        "1:2:4,16,64",
        """p = MatMul(x, w)  h = Reshape(p, heads)  t = Transpose<perm=[0,2,1,3]>(h)
           e = Slice(t, zero, end, last, two)  o = Slice(t, one, end, last, two)  n = Neg(o)
           i = Unsqueeze(n, last)  j = Unsqueeze(e, last)  c = Concat<axis=-1>(i, j)
           z = Shape(t)  r = Reshape(c, z)  m = Mul(r, sines)  q = Add(t, m)
           k = Transpose<perm=[0,1,3,2]>(q)  s = MatMul(q, k)  y = ReduceSum<keepdims=0>(s, one)""",
        dict(w=(64, 64), sines=(16, 32)),
    ),
    **{
        rule: (f"1:2:4,{heads},256,{width}", ATTENTION, dict(w=(width, width)))
        for rule, heads, width in [("single-head", 1, 64), ("wide-heads", 2, 256)]
    },
    **dict.fromkeys(
        ("map-product", "map-gelu"),
        (
            "1:2:4,256,32",
            """p = MatMul(x, up)  u = Add(p, b)  t = Transpose<perm=[0,2,1]>(u)  m = Reshape(t, whole)
               c = Conv<group=128, pads=[1,1,1,1]>(m, w, b)  f = Reshape(c, flat)
               r = Transpose<perm=[0,2,1]>(f)  a = Gelu(r)  y = MatMul(a, down)""",
            dict(up=(32, 128), b=(128,), w=(128, 1, 3, 3), down=(128, 32)),
        ),
    ),
    "mean-by-product": (
        "1:2:5,32,28,28",
        "c = Conv(x, w)  a = Relu(c)  y = GlobalAveragePool(a)",
        dict(w=(32, 32, 1, 1)),
    ),
    "sub-pixel-1d": (
        "1:2:4,32,1:50:99",
        "y = ConvTranspose<strides=[4], pads=[2,2]>(x, w, b)",
        dict(w=(32, 16, 8), b=(16,)),
    ),
    "paired-columns": (
        "1:2:4,16,1:1000:20001",
        "c = Conv<pads=[3,3]>(x, w, b)  a = LeakyRelu(c)  y = Conv<pads=[6,0]>(a, w)",
        dict(w=(16, 16, 7), b=(16,)),
    ),
    "split-kernel": (
        "1:2:4,96,1:50:99",
        "y = Conv<group=2, pads=[64,64]>(x, w, b)",
        dict(w=(96, 48, 128), b=(96,)),
    ),
    "split-filters": (
        "1:2:4,32,4:8:20,4:8:20",
        """c = Conv(x, w, b)  r = Relu(c)  p, q = Split<axis=1, num_outputs=2>(r)
           d = Conv<pads=[1,1,1,1]>(q, v)  y = Concat<axis=1>(p, d)""",
        dict(w=(64, 32, 1, 1), v=(32, 32, 3, 3), b=(64,)),
    ),
    "one-group": (
        "1:2:4,32,12,20",
        """c = Conv(x, w)  r = Reshape(c, row)  i = InstanceNormalization(r, unit, none)
           z = Shape(c)  n = Reshape(i, z)  m = Mul(n, b)  y = Add(m, b)""",
        dict(w=(32, 32, 1, 1), b=(32, 1, 1)),
    ),
    "small-group-norm": (
        "2,32,12,20",
        """c = Conv(x, w)  r = Reshape(c, halves)  i = InstanceNormalization(r, units, nones)
           z = Shape(c)  n = Reshape(i, z)  m = Mul(n, b)  y = Add(m, b)""",
        dict(w=(32, 32, 1, 1), b=(32, 1, 1)),
    ),
    "shared-input": (
        "1:2:4,32,4:8:20,4:8:20",
        """a = Conv<pads=[1,1,1,1]>(x, w, b)  r = Relu(a)  c = Concat<axis=1>(x, r)
           d = Conv<pads=[1,1,1,1]>(c, v)  y = Relu(d)""",
        dict(w=(32, 32, 3, 3), v=(32, 64, 3, 3), b=(32,)),
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("rule", CASES)
def test_the_engine_passes_with_its_rewrite(rule):
    shapes, body, weights = CASES[rule]
    axes = [f"S{axis}" if ":" in size else size for axis, size in enumerate(shapes.split(","))]
    text = f"(float[{','.join(axes)}] x) => (float[{','.join('ABCD'[: len(axes)])}] y) {{ {body} }}"
    arrays = {name: random(*shape, scale=0.1) for name, shape in weights.items()}
    source = models.save(text, opset=20, **arrays, **SETTINGS)
    result = trtsmith.build(source, "m.engine", shapes={"x": shapes}, layer_seconds=0)
    manifest = json.loads(Path("m.engine.json").read_text())
    assert result.verification.engine_executed
    if rule == "sample-constants":  # Its case expands to a shape, which stays wide.
        assert all("from a shape" in each.reason for each in result.mix.kept_wide)
    else:
        assert result.mix.narrow_share == 1
    assert not manifest.get("workarounds")
    assert (rule in manifest["rewrites"]) == (rule in default_rewrites(find_gpu().target))
