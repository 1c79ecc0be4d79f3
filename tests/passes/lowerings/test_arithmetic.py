"""Bit operators, and the operators that are a line or two of arithmetic."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lowering import assert_close, assert_same, evaluate, ints, lowered, one_node, run
from models import random

from trtsmith.graph.tidy import tidy
from trtsmith.passes.repairs import repaired

SPECIAL = np.float32([0, 1, -1, -2.5, 7, np.inf, -np.inf, np.nan])


def since(opset):
    return pytest.mark.skipif(onnx.defs.onnx_opset_version() < opset, reason=f"needs opset {opset}")


def any_integers(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    array = np.random.default_rng(seed).integers(
        limits.min, limits.max, shape, dtype, endpoint=True
    )
    array.flat[:3] = np.array([limits.min, limits.max, 0], dtype)[: array.size]
    return array


@settings(max_examples=20)
@given(
    st.sampled_from(["And", "Or", "Xor", "Not"]), st.sampled_from(["int8", "int32", "int64"]),
    st.sampled_from([None, 0, 5, -1, -8, 127]),
)  # fmt: skip
def test_bitwise(op, dtype, mask):
    inputs = {"a": any_integers(dtype, 4, 6)}
    if op != "Not":
        inputs["b"] = any_integers(dtype, 6, seed=1) if mask is None else np.array([mask], dtype)
    assert_same(*one_node(f"Bitwise{op}", inputs, ["b"] * (mask is not None), outputs=[dtype]))


def shift(dtype, direction, opset):
    bits = np.iinfo(dtype).bits
    amounts = np.array([0, 1, 3, bits - 2, bits - 1, bits, bits + 5, -1]).astype(dtype)
    inputs = {"x": any_integers(dtype, 9, 1), "by": amounts}
    return one_node("BitShift", inputs, outputs=[dtype], opset=opset, direction=direction)


def by_numpy(model, feeds):
    left = model.graph.node[0].attribute[0].s == b"LEFT"
    return [(np.left_shift if left else np.right_shift)(feeds["x"], feeds["by"])]


@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32"])
def test_an_unsigned_shift_is_spelled_out_with_its_carrier(dtype, direction):
    model, feeds = shift(dtype, direction, 17)
    graph = repaired(tidy(ir.from_proto(model)), ())[0]
    carried = {
        value.name: feeds[value.name].astype(value.dtype.numpy()) for value in graph.graph.inputs
    }
    assert_close(run(ir.to_proto(graph), carried), by_numpy(model, feeds), 0)


@since(28)
@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_a_signed_shift(dtype, direction):
    assert_same(*shift(dtype, direction, 28), oracle=by_numpy)


@since(29)
@pytest.mark.parametrize("op", ["Log1p", "Expm1"])
def test_near_zero_every_digit_stays(op):
    sizes = np.geomspace(1e-30, 50, 2000, dtype=np.float32)
    x = np.concatenate([sizes, -sizes, SPECIAL])
    model, feeds = one_node(op, {"x": x}, opset=29)
    with np.errstate(all="ignore"):
        expected = getattr(np, op.lower())(x.astype(np.float64))
    np.testing.assert_allclose(run(lowered(model), feeds)[0], expected, rtol=1e-6)


@since(26)
@settings(max_examples=20)
@given(st.integers(-2, 1), ints(4, 0, 1))
def test_cum_prod(axis, switches):
    model, feeds = one_node(
        "CumProd", {"x": random(5, 9), "axis": axis}, ["axis"] * switches[0], opset=26,
        dynamic=switches[0] and switches[1], reverse=switches[2], exclusive=switches[3],
    )  # fmt: skip
    assert_same(model, feeds, oracle=evaluate)


@since(28)
def test_the_floored_remainder_of_floats():
    inputs = {"a": SPECIAL[:, None], "b": SPECIAL}
    with np.errstate(all="ignore"):
        assert_same(
            *one_node("Mod", inputs, opset=28), oracle=lambda *_: [np.mod(*inputs.values())]
        )


def test_the_remainder_of_int8():
    inputs = {"a": any_integers("int8", 9, 1), "b": np.int8([3, -7, 100])}
    assert_same(*one_node("Mod", inputs, outputs=["int8"]))


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize(("keepdims", "last"), [(0, 0), (1, 1)])
def test_the_extreme_of_a_vector(op, keepdims, last):
    options = {"outputs": ["int64"], "keepdims": keepdims, "select_last_index": last}
    assert_same(*one_node(op, {"x": np.float32([0, 2, -1, 2, -1, 1])}, **options))


def test_a_vector_times_a_stack():
    assert_same(*one_node("MatMul", {"a": random(4), "b": random(2, 4, 3)}))


@pytest.mark.parametrize("shape", [(1, 1), (3, 2, 2), (3, 3), (2, 3, 4, 4)])
def test_determinant(shape):
    assert_same(*one_node("Det", {"x": random(*shape)}, dynamic=False))


def test_batch_statistics():
    inputs = {"x": random(3, 4, 5) + 2} | {n: random(4, seed=ord(n)) ** 2 for n in "sbmv"}
    options = {"outputs": ["float"] * 3, "training_mode": 1, "momentum": 0.7, "epsilon": 0.01}
    assert_same(*one_node("BatchNormalization", inputs, **options))
