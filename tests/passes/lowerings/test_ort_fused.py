"""ONNX Runtime's fused operators, each against ONNX Runtime or, with no CPU kernel, NumPy."""

import math

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lowering import assert_builds, assert_executes, assert_same, one_node, run
from models import random

import trtsmith
from trtsmith.errors import BuildError

MS = "com.microsoft::"
sizes, flags = st.integers(1, 3), st.booleans()


def ints(high, *shape, low=0, seed=0, dtype=np.int32):
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


def maybe(draw, array):
    return array if draw(flags) else None


@st.composite
def gelus(draw):
    op = draw(st.sampled_from(["Gelu", "BiasGelu", "FastGelu", "QuickGelu"]))
    inputs = {"x": random(draw(sizes), 3, 8, scale=3)}
    if op == "BiasGelu" or (op == "FastGelu" and draw(flags)):
        inputs["bias"] = random(8)
    return one_node(MS + op, inputs, {"bias"}, alpha=maybe(draw, 1.0) if "Quick" in op else None)


@st.composite
def fused_convs(draw):
    choices = [("Relu", None), ("Tanh", None), ("Sigmoid", None), ("LeakyRelu", [0.2]), ("Clip", [-0.5, 1.0]), ("HardSigmoid", [0.3, 0.4])]  # fmt: skip
    name, parameters = draw(st.sampled_from(choices))
    batch, group, stride = draw(sizes), draw(st.integers(1, 2)), draw(st.integers(1, 2))
    inputs = {
        "x": random(batch, 4, 6, 6),
        "w": random(4, 4 // group, 3, 3, scale=0.3),
        "b": maybe(draw, random(4)),
        "z": maybe(draw, random(batch, 4, 6 // stride, 6 // stride, seed=1)),
    }
    window = dict(group=group, strides=[stride] * 2, pads=[1] * 4)
    return one_node(MS + "FusedConv", inputs, {"w", "b"}, activation=name, activation_params=parameters, **window)  # fmt: skip


@st.composite
def fused_gemms(draw):
    choices = [("Relu", {}), ("Softsign", {}), ("Elu", {"alpha": 0.5}), ("LeakyRelu", {"alpha": 0.2}), ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}), ("Selu", {"alpha": 1.5, "gamma": 1.2})]  # fmt: skip
    name, parameters = draw(st.sampled_from(choices))
    inputs = {"a": random(4, 4), "b": random(4, 4, seed=1), "c": maybe(draw, random(4))}
    attributes = {f"activation_{key}": value for key, value in parameters.items()}
    attributes |= dict(transA=int(draw(flags)), transB=int(draw(flags)), alpha=0.7, beta=1.3)
    return one_node(MS + "FusedGemm", inputs, {"b", "c"}, activation=name, **attributes)


@st.composite
def fused_matmuls(draw):
    shape = [3] * draw(st.integers(2, 4))
    names = ["transA", "transB", *(["transBatchA", "transBatchB"] if len(shape) > 2 else [])]
    attributes = {name: int(draw(flags)) for name in names}
    inputs = {"a": random(*shape), "b": random(*shape, seed=1)}
    return one_node(MS + "FusedMatMul", inputs, alpha=maybe(draw, 0.3), **attributes)


@st.composite
def norms(draw):
    x, gamma = random(batch := draw(sizes), 3, 8) + 1, random(8, seed=2)
    if (kind := draw(st.sampled_from(["Skip", "SkipSimplified", "Simplified"]))) == "Simplified":
        axis = draw(st.sampled_from([-1, 1, 2]))
        inputs = {"x": x, "g": random(3, 8) if axis == 1 else gamma}
        return one_node("SimplifiedLayerNormalization", inputs, {"g"}, axis=axis, epsilon=0.01)
    skip = random(*draw(st.sampled_from([(batch,), (1,), ()])), 3, 8, seed=1)
    inputs = {"x": x, "skip": skip, "g": gamma}
    inputs |= {"beta": maybe(draw, random(8, seed=3))} if kind == "Skip" else {}
    inputs["bias"] = maybe(draw, random(8, seed=4))
    op, weights = f"{MS}{kind}LayerNormalization", {"g", "beta", "bias"}
    model, feeds = one_node(op, inputs, weights, outputs=["float"] * 4, epsilon=0.01)
    model.graph.node[0].output[1:3] = "", ""
    del model.graph.output[1:3]
    return model, feeds


@st.composite
def embeddings(draw):
    shape, kinds = (draw(sizes), 5), draw(flags)
    inputs = {
        "ids": ints(20, *shape),
        "segments": ints(2, *shape, seed=1) if kinds else None,
        "words": random(20, 8),
        "places": random(9, 8, seed=1),
        "kinds": random(2, 8, seed=2) if kinds else None,
        "gamma": random(8, seed=3),
        "beta": random(8, seed=4),
        "mask": maybe(draw, ints(2, *shape, seed=2)),
        "positions": maybe(draw, ints(9, *shape, seed=3)),
    }
    weights, outputs = {"words", "places", "kinds", "gamma", "beta"}, ("float", "int32", "float")
    return one_node(MS + "EmbedLayerNormalization", inputs, weights, outputs=outputs)


def key_masks(batch, length, total):
    ends, starts = ints(total + 1, batch, low=2), np.zeros(batch, np.int32)
    raw = ints(2, batch, length, total) | (np.arange(total) == 0)
    return [None, ends, np.concatenate([ends, starts]), raw[:, 0], raw]


@st.composite
def attentions(draw):
    batch, past, causal = draw(sizes), draw(st.sampled_from([0, 2])), draw(flags)
    hidden = [8, 8, 12] if not past and draw(flags) else None
    masks = key_masks(batch, 4, 4 + past)
    masks += [] if causal else [np.int32([4] * batch + [1] * batch)]
    inputs = {
        "x": random(batch, 4, 6),
        "w": random(6, sum(hidden or [24]), scale=0.4),
        "b": random(sum(hidden or [24])),
        "mask": draw(st.sampled_from(masks)),
        "past": random(2, batch, 2, past, 4) if past else None,
        "extra": None if past else maybe(draw, random(1, 2, 4, 4)),
    }
    return one_node(
        MS + "Attention", inputs, {"w", "b"}, outputs=["float"] * (2 if past else 1), num_heads=2,
        unidirectional=int(causal), qkv_hidden_sizes=hidden, scale=maybe(draw, 0.3),
        mask_filter_value=maybe(draw, -3.0),
    )  # fmt: skip


@st.composite
def multi_head_attentions(draw):
    batch, kind = draw(sizes), draw(st.sampled_from(["self", "past", "cross", "heads"]))
    length, past = 4 if kind in ("self", "past") else 5, 2 if kind == "past" else 0
    shape = (batch, 2, length, 4) if kind == "heads" else (batch, length, 8)
    masks = key_masks(batch, 4, length + past)
    inputs = {
        "q": random(batch, 4, 8),
        "k": random(*shape, seed=1),
        "v": random(*shape, seed=2),
        "bias": maybe(draw, random(24)),
        "mask": draw(st.sampled_from(masks[:2] + masks[3:])),
        "extra": maybe(draw, random(batch, 2, 4, length + past)),
        "past_k": random(batch, 2, past, 4, seed=3) if past else None,
        "past_v": random(batch, 2, past, 4, seed=4) if past else None,
    }
    causal, outputs = int(length == 4 and draw(flags)), ["float"] * (3 if past else 1)
    return one_node(MS + "MultiHeadAttention", inputs, {"bias"}, outputs=outputs, num_heads=2, unidirectional=causal)  # fmt: skip


def angles(half):
    return {"cos": np.cos(random(12, half)), "sin": np.sin(random(12, half))}


@st.composite
def rotations(draw):
    batch, partly = draw(sizes), draw(flags)
    x = random(batch, 3, 16) if draw(flags) else random(batch, 2, 3, 8)
    positions = ints(12, batch, 3, dtype=np.int64) if draw(flags) else np.int64([4])
    part = dict(rotary_embedding_dim=4, num_heads=2) if partly else {}
    inputs = {"x": x, "positions": positions, **angles(2 if partly else 4)}
    return one_node(MS + "RotaryEmbedding", inputs, {"cos", "sin"}, interleaved=int(draw(flags)), **part)  # fmt: skip


@st.composite
def group_query_attentions(draw):
    batch, length, past = draw(st.sampled_from([(2, 4, 0), (2, 1, 5), (1, 3, 2)]))
    packed, turns = draw(flags), draw(flags)
    last = np.int32([length + past - 1, length + past - 1 - (2 if past else 0)][:batch])
    inputs = {
        "q": random(batch, length, 128 if packed else 64),
        "k": None if packed else random(batch, length, 32, seed=1),
        "v": None if packed else random(batch, length, 32, seed=2),
        "past_k": random(batch, 2, past, 16, seed=3) if past else None,
        "past_v": random(batch, 2, past, 16, seed=4) if past else None,
        "last": last,
        "total": np.int32(length + past),
        **(angles(8) if turns else {}),
    }
    return one_node(
        MS + "GroupQueryAttention", inputs, {"cos", "sin", "total"}, outputs=["float"] * 3,
        num_heads=4, kv_num_heads=2, do_rotary=int(turns), rotary_interleaved=int(draw(flags)),
        local_window_size=maybe(draw, 2), softcap=maybe(draw, 2.0),
    )  # fmt: skip


KINDS = [
    gelus, fused_convs, fused_gemms, fused_matmuls, norms, embeddings, attentions,
    multi_head_attentions, rotations, group_query_attentions,
]  # fmt: skip


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
@settings(max_examples=15)
@given(st.data())
def test_a_fused_operator_computes_the_same(kind, data):
    assert_same(*data.draw(kind()))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
@settings(max_examples=2)
@given(st.data())
def test_a_fused_operator_executes(kind, data):
    assert_executes(*data.draw(kind()), tolerance=1e-2)


def group_norm(x, gamma, beta):
    groups = x.reshape(len(x), -1, 2, 4)
    normal = (groups - groups.mean((1, 3), keepdims=True)) / groups.std((1, 3), keepdims=True)
    return normal.reshape(x.shape) * gamma + beta


def without_cpu_kernel(op):
    """A model, its feeds, and what the operator's description says that it gives."""
    x, g, b, erf = random(2, 4, 4, 8), random(8, seed=1), random(8, seed=2), np.vectorize(math.erf)
    w, rows, skip = random(6, 2, 2, 8, seed=3, scale=0.2), x.reshape(2, 16, 8), random(2, 8)
    normal, biased, product = group_norm(x, g, b), rows + b, rows @ w[:, 0, 0].T + b[:6]
    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 2), (1, 2))
    curve = np.tanh(math.sqrt(2 / math.pi) * (product + 0.044715 * product**3))
    left, right = np.split(biased, 2, -1)
    inputs, attributes, expected = {
        "GroupNorm": (dict(x=x, g=g, b=b), dict(groups=2, activation=1), normal / (1 + np.exp(-normal))),
        "SkipGroupNorm": (dict(x=x, g=g, b=b, skip=skip, bias=g), dict(groups=2, activation=0), group_norm(x + skip[:, None, None] + g, g, b)),
        "NhwcConv": (dict(x=x, w=w, b=b[:6]), {}, np.einsum("nyxcij,mijc->nyxm", windows, w) + b[:6]),
        "BiasAdd": (dict(x=rows, b=b, skip=2 * rows), {}, biased + 2 * rows),
        "BiasSplitGelu": (dict(x=rows, b=b), {}, left * right * (1 + erf(right / 2**0.5)) / 2),
        "GemmFastGelu": (dict(x=rows, w=w[:, 0, 0].T, b=b[:6]), {}, product * (1 + curve) / 2),
    }[op]  # fmt: skip
    model, feeds = one_node(MS + op, inputs, {"g", "b", "w", "bias"}, **attributes)
    return model, feeds, lambda *_: [expected]


GPU_ONLY = ["BiasAdd", "BiasSplitGelu", "GemmFastGelu", "GroupNorm", "NhwcConv", "SkipGroupNorm"]


@pytest.mark.parametrize("op", GPU_ONLY)
def test_an_operator_without_a_cpu_kernel_follows_its_description(op):
    model, feeds, oracle = without_cpu_kernel(op)
    assert_same(model, feeds, oracle=oracle, tolerance=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("op", GPU_ONLY)
def test_an_operator_without_a_cpu_kernel_executes(op):
    model, feeds, oracle = without_cpu_kernel(op)
    assert_executes(model, feeds, oracle=oracle, tolerance=1e-2)


def test_the_result_says_when_the_reference_is_lowered_too():
    (repair,) = assert_builds(*without_cpu_kernel("GroupNorm")[:2]).repairs
    assert "for the reference too" in repair.description


def test_packed_heads_equal_separate_ones():
    packed = random(2, 3, 2, 3, 4)
    apart = {name: packed[:, :, :, i].reshape(2, 3, 8) for i, name in enumerate("qkv")}
    expected = run(*one_node(MS + "MultiHeadAttention", apart, num_heads=2))
    for inputs in ({"q": packed}, {"q": apart["q"], "k": packed[:, :, :, 1:].copy()}):
        model, feeds = one_node(MS + "MultiHeadAttention", inputs, num_heads=2)
        assert_same(model, feeds, oracle=lambda *_: expected)


def test_a_namesake_of_a_standard_operator_never_reaches_the_parser():
    inputs = {"x": random(1, 2, 3, 8), "positions": np.int64([[0, 1, 2]]), **angles(4)}
    result = assert_builds(*one_node(MS + "RotaryEmbedding", inputs, {"cos", "sin"}))
    assert "com.microsoft::RotaryEmbedding" in result.repairs[0].description


def test_a_form_that_has_no_rule_is_refused_by_name():
    inputs = {"a": random(2, 16), "b": ints(255, 3, 1, 8, dtype=np.uint8), "scales": random(3, 1)}
    model, _ = one_node(MS + "MatMulNBits", inputs, {"b"}, dynamic=False, K=16, N=3, block_size=16)
    onnx.save(model, "m.onnx")
    with pytest.raises(BuildError, match=r"(?s)'node'.*before optimising"):
        trtsmith.build("m.onnx", "m.engine")
