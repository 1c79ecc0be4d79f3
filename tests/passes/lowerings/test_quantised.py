"""Quantised operators against ONNX Runtime. Integers must be equal, but for ties in rounding."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from lowering import assert_builds, assert_close, evaluate, lowered, one_node, run
from models import random

import trtsmith
from trtsmith.runtime.onnxruntime.runner import OnnxRunner

MS = "com.microsoft::"
sizes, flags = st.integers(1, 3), st.booleans()
bytes_ = st.sampled_from([np.uint8, np.int8])
pairs = st.sampled_from([(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)])


def steps(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape).astype(dtype)


def weights(dtype, *shape):
    """Seven bits, as CPUs without VNNI saturate on eight."""
    return steps(dtype, *shape, seed=7) // 2


def zero(dtype, *shape, seed=0):
    return (steps(np.int8, *shape, seed=seed) // 4 + np.int32(128) * (dtype == np.uint8)).astype(
        dtype
    )


def scales(size, *shape):
    return (size * (1 + np.random.default_rng(3).random(shape))).astype(np.float32)


def tensor(name, dtype, *shape, seed=0):
    return {
        name: steps(dtype, *shape, seed=seed),
        f"{name}_scale": scales(0.0213 + 0.0071 * seed),
        f"{name}_zero": zero(dtype, seed=seed),
    }


def result(dtype, size):
    return {"scale": scales(size), "zero": zero(dtype, seed=5)}


def node(op, inputs, output, fed=("x", "y", "condition"), **attributes):
    outputs = [np.dtype(each).name for each in (output if isinstance(output, list) else [output])]
    return one_node(op, inputs, set(inputs) - set(fed), outputs=outputs, **attributes)


@st.composite
def conversions(draw):
    dtype = draw(st.sampled_from([np.uint8, np.int8, np.uint16, np.int16]))
    choices = [
        ((), {}),
        ((4,), {}),
        ((6,), {"axis": -1}),
        ((2, 4, 2), {"axis": 2, "block_size": 3}),
    ]
    shape, attributes = draw(st.sampled_from(choices))
    given = {"scale": scales(0.01, *shape), "zero": zero(dtype, *shape)}
    fed = ["x", *(given if draw(flags) else ())]
    if draw(flags):
        return node("QuantizeLinear", {"x": random(2, 4, 6), **given}, dtype, fed, opset=21, **attributes)  # fmt: skip
    return node("DequantizeLinear", {"x": steps(dtype, 2, 4, 6), **given}, np.float32, fed, opset=21, **attributes)  # fmt: skip


@st.composite
def dynamic_quantisers(draw):
    x = (random(draw(sizes), 9) + draw(st.sampled_from([0, -9, 9]))) * draw(st.sampled_from([1, 0]))
    return node("DynamicQuantizeLinear", {"x": x}, [np.uint8, np.float32, np.uint8])


@st.composite
def integer_products(draw):
    left, right = draw(pairs)
    if draw(flags):
        inputs = {"x": steps(left, draw(sizes), 3, 8), "w": weights(right, 8, 5)}
        inputs |= {"x_zero": zero(left), "w_zero": zero(right, *[5] * draw(flags))}
        inputs = dict(list(inputs.items())[: draw(st.integers(2, 4))])
        return node("MatMulInteger", inputs, np.int32, ["x", "x_zero"])
    inputs = {"x": steps(np.uint8, draw(sizes), 4, 5, 5), "w": steps(np.uint8, 6, 2, 3, 3)}
    inputs |= {"x_zero": zero(np.uint8), "w_zero": zero(np.uint8, seed=1)}
    return node("ConvInteger", inputs, np.int32, group=2, pads=[draw(sizes) - 1] * 4)


@st.composite
def float_products(draw):
    right, columns = draw(bytes_), [6] * draw(flags)
    w, w_scale, w_zero = weights(right, 8, 6), scales(0.01, *columns), zero(right, *columns)
    x, x_scale, x_zero = tensor("x", np.uint8, draw(sizes), 3, 8).values()
    bias = random(6)
    op, inputs = draw(st.sampled_from([
        ("DynamicQuantizeMatMul", dict(x=random(2, 3, 8), w=w, s=w_scale, z=w_zero, b=bias)),
        ("MatMulIntegerToFloat", dict(x=x, w=w, xs=x_scale, s=w_scale, xz=x_zero, z=w_zero, b=bias)),
        ("QAttention", dict(x=x, w=w, b=bias, xs=scales(0.005), s=w_scale, mask=None, xz=x_zero, z=w_zero)),
    ]))  # fmt: skip
    return node(MS + op, inputs, np.float32, num_heads=1 if op == "QAttention" else None)


@st.composite
def qlinear_products(draw):
    (left, right), channels = draw(pairs), [6] * draw(flags)
    rest = {
        "w_scale": scales(0.01, *channels),
        "w_zero": np.full(channels, 3 * (left == np.uint8), right),
    }
    bias = {"bias": steps(np.int16, 6).astype(np.int32) if draw(flags) else None}
    kind, turned = draw(st.sampled_from(["conv", "matmul", "gemm"])), draw(flags)
    if kind == "conv":
        inputs = tensor("x", left, draw(sizes), 4, 4, 4) | {"w": weights(right, 6, 2, 3, 3)} | rest
        op, last = (MS + "QLinearConv", 1) if turned else ("QLinearConv", None)
        return node(op, inputs | result(left, 0.1) | bias, left, group=2, pads=[1] * 4, channels_last=last)  # fmt: skip
    if kind == "matmul":
        inputs = tensor("x", left, draw(sizes), 4, 8) | {"w": weights(right, 8, 6)} | rest
        return node("QLinearMatMul", inputs | result(left, 0.1), left)
    w = weights(right, 6, 8) if turned else weights(right, 8, 6)
    inputs = tensor("x", left, 8, 8) | {"w": w} | rest | bias
    inputs |= result(left, 0.1) if draw(flags) else {}
    output = left if "scale" in inputs else np.float32
    return node(
        MS + "QGemm", inputs, output, transA=int(draw(flags)), transB=int(turned), alpha=0.5
    )


@st.composite
def qlinear_others(draw):
    dtype, last = draw(bytes_), int(draw(flags))
    x, y, out = (
        tensor("x", dtype, 2, 4, 4, 4),
        tensor("y", dtype, 2, 4, 4, 4, seed=1),
        result(dtype, 0.0317),
    )
    probability = {"scale": np.float32(1 / 256), "zero": dtype(np.iinfo(dtype).min)}
    window = dict(kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
    op, inputs, attributes = draw(st.sampled_from([
        ("QLinearAdd", x | tensor("y", dtype, 4, seed=1) | out, {}),
        ("QLinearMul", x | y | out, {}),
        ("QLinearSigmoid", x | probability, {}),
        ("QLinearLeakyRelu", x | out, dict(alpha=0.2)),
        ("QLinearSoftmax", x | probability, dict(axis=2, opset=None)),
        ("QLinearConcat", out | x | y, dict(axis=1)),
        ("QLinearWhere", {"condition": random(4) > 0} | x | y | out, {}),
        ("QLinearGlobalAveragePool", x | out, dict(channels_last=last)),
        ("QLinearAveragePool", x | out, dict(channels_last=last, count_include_pad=1, **window)),
        ("NhwcMaxPool", {"x": x["x"]}, window),
    ]))  # fmt: skip
    model, feeds = node(MS + op, inputs, dtype, **attributes | {"opset": 18})
    if "opset" in attributes:
        model.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", 11 + 2 * last))
    return model, feeds


@st.composite
def blocks(draw):
    bits, depth = draw(st.sampled_from([4, 8])), draw(st.sampled_from([48, 40]))
    packed, scale = steps(np.uint8, 5, 3, 2 * bits), scales(0.01, 5, 3)
    zeros = [None, steps(np.uint8, 5, 2 if bits == 4 else 3, seed=1)]
    if draw(flags):
        inputs = {"w": packed.reshape(5, -1), "x": np.int64([[4, 0], [-1, 2]]), "s": scale}
        inputs["z"] = draw(st.sampled_from(zeros))
        return node(MS + "GatherBlockQuantized", inputs, np.float32, bits=bits, block_size=16)
    zeros += [random(5, 3) + 8] if bits == 4 else []
    inputs = {"x": random(2, 3, depth), "w": packed, "s": scale, "z": draw(st.sampled_from(zeros))}
    inputs |= {"groups": None, "bias": random(5)} if draw(flags) else {}
    return node(MS + "MatMulNBits", inputs, np.float32, K=depth, N=5, bits=bits, block_size=16)


@st.composite
def embeddings(draw):
    tables = {"words": (20, 8), "places": (9, 8), "kinds": (2, 8), "gamma": (8,), "beta": (8,)}
    ids = (steps(np.uint8, draw(sizes), 5) % 20).astype(np.int32)
    inputs = {"x": ids, "y": ids % 2} | {
        n: steps(np.uint8, *s, seed=len(n)) for n, s in tables.items()
    }
    inputs |= {"mask": None} | {f"{name}_scale": scales(0.01 * len(name)) for name in tables}
    inputs |= {f"{name}_zero": zero(np.uint8, seed=len(name)) for name in tables}
    return node(MS + "QEmbedLayerNormalization", inputs, [np.float32, np.int32])


KINDS = [
    conversions, dynamic_quantisers, integer_products, float_products, qlinear_products,
    qlinear_others, blocks, embeddings,
]  # fmt: skip


def assert_equal_but_for_ties(outputs, expected, tolerance):
    """ONNX Runtime's kernels order their scales in their own ways, which tips a rare tie."""
    for output, wanted in zip(outputs, expected, strict=True):
        if wanted.dtype.itemsize > 2:
            assert_close([output], [wanted], tolerance)
        else:
            apart = np.abs(output.astype(int) - wanted)
            assert output.shape == wanted.shape and apart.max() <= 1 and apart.mean() < 0.02


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
@settings(max_examples=30)
@given(st.data())
def test_a_quantised_operator_computes_the_same(kind, data):
    model, feeds = data.draw(kind())
    expected, runner = run(model, feeds), OnnxRunner(ir.from_proto(lowered(model)), literal=True)
    assert_equal_but_for_ties(list(runner(feeds).values()), expected, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
@settings(max_examples=4)
@given(st.data())
def test_a_quantised_operator_executes(kind, data):
    model, feeds = data.draw(kind())
    assume(any(array.any() for array in feeds.values()))
    with trtsmith.load(assert_builds(model, feeds, precision="fp32").path) as engine:
        assert_equal_but_for_ties(list(engine(feeds).values()), run(model, feeds), 1e-2)


def test_long_integer_sums_are_exact():
    inputs = {"x": steps(np.uint8, 3, 4000) | 128, "w": steps(np.uint8, 4000, 2, seed=1) | 128}
    model, feeds = node("MatMulInteger", inputs, np.int32)
    (expected,) = evaluate(model, feeds)
    assert expected.min() > 2**26
    np.testing.assert_array_equal(run(lowered(model), feeds)[0], expected)
