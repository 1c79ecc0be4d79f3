import os
from dataclasses import replace
from pathlib import Path

import models
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import random

import trtsmith
from trtsmith import InputError
from trtsmith.passes.precision.calibration import load_calibration, save_calibration
from trtsmith.passes.precision.histogram import Histogram

FIXTURES = Path(__file__).parents[2] / "fixtures"
IMAGES = random(40, 3, 16, 16)


def export(source, precision="int8", **options):
    result = trtsmith.export(source, "q.onnx", precision=precision, batch="1:4:8", **options)
    onnx.checker.check_model("q.onnx", full_check=True)
    return result


@pytest.mark.parametrize(("precision", "stored"), [("int8", "INT8"), ("fp8", "FLOAT8E4M3FN")])
def test_nodes_are_placed_where_tensorrt_fuses_them(precision, stored):
    result = export(models.residual_cnn(), precision, data=IMAGES)
    graph = onnx.load("q.onnx").graph
    maker = {node.output[0]: node for node in graph.node}
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type in ("Conv", "Gemm"):
            data, weight = (maker[name] for name in node.input[:2])
            assert maker[data.input[0]].op_type == "QuantizeLinear"
            values, scale, zero = (weights[name] for name in weight.input)
            assert values.data_type == getattr(onnx.TensorProto, stored)
            assert scale.dims == values.dims[:1]
            assert not onnx.numpy_helper.to_array(zero).astype(np.float32).any()
            assert all(
                weights[bias].data_type == onnx.TensorProto.FLOAT16 for bias in node.input[2:]
            )
    assert [maker[name].op_type for name in maker["s"].input] == ["Conv", "DequantizeLinear"]
    assert sum(node.op_type == "QuantizeLinear" for node in graph.node) == 3
    assert result.verification.real_samples == 10
    assert result.notes[0] == "Calibrated on 30 samples, and judged on others."


def test_weights_alone_need_no_data():
    result = export(models.residual_cnn(), "int8-weights")
    assert "QuantizeLinear" not in {node.op_type for node in onnx.load("q.onnx").graph.node}
    assert result.size_bytes < 0.33 * os.path.getsize("model.onnx")


def test_noise_calibrates_only_when_asked():
    with pytest.raises(InputError, match="needs real samples"):
        export(models.mlp())
    assert "Calibrated on noise" in export("model.onnx", calibrate_on_noise=True).notes[0]


def test_few_samples_are_said_to_flatter():
    assert "the same 8 samples" in export(models.mlp(), data=random(8, 16)).notes[0]


def test_a_sensitive_layer_stays_float():
    uneven = np.ones(32, np.float32)
    uneven[0] = 1000  # One channel takes the whole range of the last layer's input.
    w1, w2 = random(16, 32, seed=1, scale=0.25), random(32, 16, seed=3, scale=0.25)
    result = export(models.mlp(w1=w1 * uneven, w2=w2 / uneven[:, None]), data=random(256, 16))
    ((node, precision, reason),) = [(k.node, k.precision, k.reason) for k in result.mix.kept_wide]
    assert (node, precision, reason[:9]) == ("y_node", "fp16", "sensitive")
    assert 0.4 < result.mix.narrow_share < 0.5


def test_scores_beside_boxes_are_not_ruined():
    source = models.save(
        """(float[N,64,8] x) => (float[N,64,8] y) {
            a = MatMul(x, scale)  y = MatMul(a, same)
        }""",
        scale=np.diag([640.0] * 4 + [1.0] * 4),
        same=np.eye(8),
    )
    x = np.random.default_rng(0).random((32, 64, 8), np.float32)
    assert [kept.node for kept in export(source, data=x).mix.kept_wide] == ["y_node"]
    assert models.error(trtsmith.run("q.onnx", x).arrays["y"][..., 4:], x[..., 4:]) < 0.02


def test_int8_is_never_fp16_in_disguise():
    with pytest.raises(
        trtsmith.ToleranceError, match="No part of the model can be in int8"
    ) as miss:
        export(models.mlp(), data=random(64, 16), tolerance=2e-3)
    assert miss.value.verification.error > 2e-3


def test_each_method_treats_outliers_as_it_should():
    values = np.append(random(200_000), 40).astype(np.float32)
    histogram = Histogram()
    for part in np.array_split(values[np.argsort(np.abs(values))], 50):  # The range keeps growing.
        histogram.add(part)
    ranges = histogram.ranges()
    assert ranges["minmax"] == 40
    assert ranges["percentile"] == pytest.approx(np.percentile(np.abs(values), 99.99), abs=0.03)
    assert 3 < ranges["entropy"] < 8


def test_a_build_from_a_saved_calibration_alone_gives_the_same_graph():
    batches = (IMAGES[start : start + 7] for start in range(0, 40, 7))
    first = export(
        models.residual_cnn(), data=batches, save_calibration="c.npz", calibrator="entropy"
    )
    graph = Path("q.onnx").read_bytes()
    second = export("model.onnx", calibration="c.npz", calibrator="entropy")
    assert Path("q.onnx").read_bytes() == graph
    assert second.verification == first.verification
    assert export("model.onnx", calibration="c.npz", data=IMAGES).verification.passed


def test_a_stale_calibration_is_noticed():
    export(models.mlp(), data=random(20, 16), save_calibration="c.npz")
    with pytest.raises(InputError, match="made from other data"):
        export("model.onnx", calibration="c.npz", data=random(20, 16, seed=1))
    with pytest.raises(InputError, match="made for another model"):
        export(models.mlp(b1=random(32)), calibration="c.npz")


def test_the_first_calibration_format_opens():
    saved = load_calibration(FIXTURES / "calibration-1.npz")
    assert (saved.count, saved.held_out, len(saved.samples)) == (15, True, 5)
    assert saved.samples[0]["x"].shape == (1, 16)
    assert set(saved.ranges["entropy"]) == {"x", "c"}


@given(st.integers(0, 10_000), st.binary(max_size=4))
def test_a_damaged_calibration_is_refused_or_whole(place, junk):
    content = (FIXTURES / "calibration-1.npz").read_bytes()
    place %= len(content)
    Path("c.npz").write_bytes(content[:place] + junk + content[place + 4 :])
    try:
        assert load_calibration(Path("c.npz")).count == 15
    except InputError as error:
        assert "damaged" in str(error)


def test_a_precision_that_tensorrt_lacks_is_refused_with_those_that_work():
    with pytest.raises(
        trtsmith.UnavailableError, match=r"cannot build .* in fp8 .* layers in .*fp16"
    ):
        trtsmith.build(
            models.mlp(),
            "m.engine",
            batch=16,
            precision="fp8",
            data=random(64, 16),
            targets=["sm75"],
        )


def test_a_layer_that_tensorrt_cannot_quantise_stays_float_and_is_named():
    options = dict(batch=4, data=IMAGES, targets=["sm75"])  # It has no INT8 matrix products.
    result = trtsmith.build(models.residual_cnn(), "m.engine", precision="int8", **options)
    (kept,) = result.mix.kept_wide
    assert (kept.node, kept.precision) == ("y_node", "fp16")
    assert "cannot build matrix products in int8 for the target sm75" in kept.reason
    assert f"{kept.reason}. So these stay in fp16: 'y_node'." in result.notes
    assert result.precision == "int8" and result.mix.narrow_share > 0.99
    again = trtsmith.build("model.onnx", "again.engine", recipe="m.engine.json", **options)
    assert [each.node for each in again.mix.kept_wide] == ["y_node"]


def test_most_of_the_work_stays_float_only_on_request():
    source = models.save(
        """(float[N,3,16,16] x) => (float[N,16,16,64] y) {
            c = Conv(x, k)  m = MatMul(c, w)  y = Tanh(m) }""",
        k=random(16, 3, 1, 1, scale=0.3),
        w=random(16, 64, scale=0.2),
    )
    options = dict(batch=4, data=IMAGES, targets=["sm75"], precision="int8")
    with pytest.raises(trtsmith.UnavailableError, match="--keep-wide MatMul"):
        trtsmith.build(source, "m.engine", **options)
    result = trtsmith.build(source, "m.engine", keep_wide="Tanh", **options)
    kept = {each.node: each.precision for each in result.mix.kept_wide}
    assert kept == {"m_node": "fp16", "y_node": "fp32"}
    assert "So these stay in fp16: 'm_node'." in str(result.notes)


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_int8_loses_under_a_point_on_labelled_digits(on_gpu):
    from sklearn.datasets import load_digits
    from sklearn.neural_network import MLPClassifier

    x, labels = load_digits(return_X_y=True)
    x = (x / 16).astype(np.float32)
    net = MLPClassifier((64,), random_state=0, tol=3e-3).fit(x[:1000], labels[:1000])
    source = models.save(
        """(float[N,64] x) => (float[N,10] y) {
            a = Gemm(x, w0, b0)  r = Relu(a)  y = Gemm(r, w1, b1)
        }""",
        **dict(zip(["w0", "w1", "b0", "b1"], net.coefs_ + net.intercepts_, strict=True)),
    )
    make, path = (trtsmith.build, "q.engine") if on_gpu else (trtsmith.export, "q.onnx")
    result = make(
        source, path, precision="int8", batch="1:16:64", data=x[:1000], metrics={"y": "top1"}
    )
    assert result.mix.kept_wide == ()
    assert result.verification.cases[0].outputs[0].agreement > 0.9
    accuracy = (trtsmith.run(path, x[1000:]).arrays["y"].argmax(1) == labels[1000:]).mean()
    print(f"digits: {net.score(x[1000:], labels[1000:]):.2%} in fp32, {accuracy:.2%} in int8")
    assert accuracy > net.score(x[1000:], labels[1000:]) - 0.01 > 0.9


def test_layers_that_a_calibration_lacks_are_measured_on_its_own_samples(caplog):
    export(models.mlp(), data=random(20, 16), save_calibration="c.npz")
    saved = load_calibration(Path("c.npz"))
    fewer = {way: {"x": ranges["x"]} for way, ranges in saved.ranges.items()}
    save_calibration(replace(saved, ranges=fewer), Path("c.npz"))
    assert export("model.onnx", calibration="c.npz").verification.passed
    assert "lacks some layers" in caplog.text
