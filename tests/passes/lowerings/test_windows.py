"""Pooling, MaxUnpool, Col2Im, DFT and STFT."""

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from lowering import assert_close, assert_same, evaluate, ints, one_node, run
from models import random

from trtsmith.runtime.onnxruntime.runner import OnnxRunner


@st.composite
def windows(draw):
    rank = draw(st.integers(1, 3))
    kernel, strides, dilations = (draw(ints(rank, 1, most)) for most in (3, 3, 2))
    padding = draw(st.sampled_from([None, None, None, "VALID", "SAME_UPPER", "SAME_LOWER"]))
    if padding:  # ONNX Runtime pads as if there were no dilations, and crops to meet a stride.
        return {"kernel_shape": kernel, "strides": np.minimum(strides, kernel), "auto_pad": padding}
    pads = [draw(st.integers(0, size - 1)) for size in kernel * 2]
    more = {"dilations": dilations, "pads": pads, "ceil_mode": draw(st.integers(0, 1))}
    return {"kernel_shape": kernel, "strides": strides, **more}


def image(attributes):
    return random(2, 3, *(7, 6, 5)[: len(attributes["kernel_shape"])])


@settings(max_examples=20)
@given(windows(), st.integers(0, 1), st.sampled_from(["float32", "int8"]))
def test_max_pool_names_the_first_of_equal_values(attributes, order, dtype):
    inputs, outputs = {"x": image(attributes).round().astype(dtype)}, (dtype, "int64")
    assert_same(*one_node("MaxPool", inputs, outputs=outputs, storage_order=order, **attributes))


@settings(max_examples=20)
@given(windows(), st.sampled_from([{"count_include_pad": 0}, {"count_include_pad": 1}, {"p": 3}]))
def test_average_and_norm_pooling(attributes, more):
    op = "LpPool" if "p" in more else "AveragePool"
    assert_same(*one_node(op, {"x": image(attributes)}, opset=19, **attributes, **more))


@pytest.mark.parametrize(("shape", "p"), [((2, 3, 7), 3), ((2, 3, 4, 5), 1)])
def test_a_global_odd_norm_drops_the_signs(shape, p):
    assert_same(*one_node("GlobalLpPool", {"x": random(*shape)}, p=p))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("sized", [False, True])
def test_max_unpool(rank, sized):
    attributes = {"kernel_shape": [2, 3, 2][:rank], "strides": [2, 3, 2][:rank]}
    x = image(attributes) if sized else random(2, 3, *(6, 6, 4)[:rank])
    values, places = run(*one_node("MaxPool", {"x": x}, outputs=("float", "int64"), **attributes))
    inputs = {"x": values, "places": places, "shape": np.array(x.shape) if sized else None}
    assert_same(*one_node("MaxUnpool", inputs, ["shape"], **attributes))


def col2im(block, strides, dilations, pads, weights=("image", "block")):
    size, rank = np.array([7, 6, 5][: len(block)]), len(block)
    counts = (
        size + pads[:rank] + pads[rank:] - (np.array(block) - 1) * dilations - 1
    ) // strides + 1
    x = random(2, 3 * np.prod(block), np.prod(counts))
    inputs = {"x": x, "image": size, "block": np.array(block)}
    return one_node("Col2Im", inputs, weights, strides=strides, dilations=dilations, pads=pads)


@settings(max_examples=20)
@given(st.integers(1, 3), st.data())
def test_col2im(rank, data):
    steps = [data.draw(ints(rank, 1, most)) for most in (3, 3, 2)]
    model, feeds = col2im(*steps, pads := data.draw(ints(2 * rank, 0, 2)))
    # ONNX Runtime is wrong on volumes of several channels, so the blocks are added up here.
    size = np.array([7, 6, 5][:rank])
    padded, blocks = np.zeros((2, 3, *size + pads[:rank] + pads[rank:])), feeds["x"]
    for index, tap in enumerate(np.ndindex(*steps[0])):
        ends = np.array(padded.shape[2:]) - (np.array(steps[0]) - 1 - tap) * steps[2]
        covered = padded[(..., *map(slice, np.multiply(tap, steps[2]), ends, steps[1]))]
        covered += blocks.reshape(2, 3, -1, *covered.shape[2:])[:, :, index]
    expected = padded[(..., *map(slice, pads[:rank], size + pads[:rank]))]
    assert_same(model, feeds, oracle=lambda *_: [expected])


@settings(max_examples=20)
@given(
    st.sampled_from([1, 2, -2]), st.sampled_from([None, 4, 7, 12]), st.integers(1, 2),
    ints(2, 0, 1), st.sampled_from([17, 20]),
)  # fmt: skip
def test_dft(axis, length, parts, switches, opset):
    inverse, onesided = switches
    assume(not onesided or parts == 1 + inverse)
    x = random(2, 8, 5, parts)
    inputs = {"x": x, "length": length, "axis": axis if opset == 20 else None}
    model, feeds = one_node(
        "DFT", inputs, ["length", "axis"], opset=opset,
        axis=axis if opset == 17 else None, inverse=inverse, onesided=onesided,
    )  # fmt: skip
    transform = [[np.fft.fft, np.fft.rfft], [np.fft.ifft, np.fft.irfft]][inverse][onesided]
    y = transform(x[..., 0] + 1j * x[..., 1] if parts == 2 else x[..., 0], length, axis % 4)
    expected = np.stack([y.real, y.imag] if np.iscomplexobj(y) else [y], -1)
    assert_same(model, feeds, oracle=lambda *_: [expected])


def test_a_long_dft_keeps_its_digits():
    assert_same(
        *one_node("DFT", {"x": random(1, 1500, 2)}, opset=17), oracle=evaluate, tolerance=3e-6
    )


@pytest.mark.parametrize(("parts", "windowed", "opset"), [(1, True, 17), (2, False, 20)])
def test_stft(parts, windowed, opset):
    inputs = {"x": random(2, 50, parts), "step": 7, "window": random(12) if windowed else None}
    inputs["length"] = None if windowed else 16
    model, feeds = one_node("STFT", inputs, ["length"], opset=opset, onesided=2 - parts)
    assert_same(model, feeds, oracle=evaluate)


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("window", [None, random(12)])
def test_the_reference_for_a_two_sided_stft_is_right(parts, window):
    inputs = {"x": random(2, 50, parts), "step": 7, "window": window, "length": 12}
    model, feeds = one_node("STFT", inputs, ["step", "length"], onesided=0)
    found = OnnxRunner(ir.from_proto(model), literal=True)(feeds)
    assert_close(found.values(), evaluate(model, feeds), 1e-5)
