"""What cannot be built is listed at once, and there is a way round it."""

import contextlib
import json
from pathlib import Path

import models
import numpy as np
import onnx
import pytest
from models import random

import trtsmith
from trtsmith import BuildError, InputError, ToleranceError

DETECTOR = """(float[1,1,50,100] x) => (float[1,1,2,2] pooled, float[1,4000] top) {
    boxes = Sigmoid(x)  scores = Flatten(x)
    pooled = MaxRoiPool<pooled_shape=[2,2]>(boxes, rois)  top, places = TopK(scores, k)
}"""


def detector():
    return models.save(DETECTOR, rois=[[0.0, 0, 0, 9, 9]], k=[4000])


def test_everything_that_tensorrt_lacks_is_listed_and_the_offered_cut_builds(cli):
    message = cli("build", detector(), "-o", "m.engine", status=2).stderr
    for words in ("'pooled_node' (MaxRoiPool)", "K is 4000", "--cut-at boxes", "--cut-at scores"):
        assert words in message
    options = "--cut-at", "boxes", "--cut-at", "scores", "--record-paths", "--json"
    result = cli("build", "model.onnx", "-o", "m.engine", *options).json
    assert [spec["name"] for spec in result["outputs"]] == ["boxes", "scores"]
    command = json.loads(Path("m.engine.json").read_text())["command"]
    assert cli(*command[1:], "-o", "again.engine", "--json").json["outputs"] == result["outputs"]
    assert (
        "Did you mean 'boxes'"
        in cli("export", "model.onnx", "-o", "m.onnx", "--cut-at=box", status=2).stderr
    )


def with_custom_operator():
    model = models.proto(
        """(float[2,4] x) => (float[2,4] y, float[2,4] d) {
        a = Relu(x)  b = acme.Triple(a)  y = Neg(b)  d = acme.Halve(x) }"""
    )
    model.opset_import.add(domain="acme", version=1)
    onnx.save(model, "model.onnx")
    return "model.onnx"


def test_unknown_operators_are_listed_though_nothing_can_run_them():
    with pytest.raises(BuildError, match=r"(?s)'b_node' \(Triple\).*--plugin.*'d_node' \(Halve\)"):
        trtsmith.build(with_custom_operator(), "m.engine")
    with pytest.raises(InputError, match=r"--operator acme::.*--reference"):
        trtsmith.export("model.onnx", "m.onnx")


def test_saved_outputs_serve_as_the_reference():
    x = random(10, 16)
    np.savez("in.npz", x=x)
    np.savez("out.npz", **(outputs := models.reference(models.mlp(), x=x)))
    options = {"batch": "1:2:4", "data": "in.npz"}
    result = trtsmith.export(
        "model.onnx", "m.onnx", precision="fp16", reference="out.npz", **options
    )
    assert (result.reference, result.verification.real_samples) == ("saved outputs", 10)
    outputs["y"][-1] *= 2
    with pytest.raises(ToleranceError):
        trtsmith.export("model.onnx", "m.onnx", reference=outputs, **options)
    assert not trtsmith.verify("model.onnx", "m.onnx", reference=outputs, **options).passed


def test_what_onnx_runtime_lacks_runs_on_the_evaluator_and_says_so():
    source = models.save("(int16[4] x) => (int16[4] y) { y = Relu(x) }")
    assert "evaluator of onnx" in trtsmith.export(source, "m.onnx").reference


def test_an_opset_and_an_ir_version_newer_than_the_runtimes():
    x = random(2, 16)
    expected = models.reference(models.mlp(), x=x)["y"]
    model = onnx.load("model.onnx")
    model.opset_import[0].version, model.ir_version = 60, 30
    onnx.save(model, "new.onnx")
    trtsmith.build("new.onnx", "m.engine", batch="1:2:4", save_onnx="m.onnx", targets=["sm86"])
    assert models.error(trtsmith.load("m.onnx")(x)["y"], expected) < 1e-2


def test_random_outputs_need_consent_and_the_others_are_still_judged():
    text = "(float[4] x) => (float[4] y, float[4] z) { r = RandomNormalLike(x)  y = Add(x, r)  z = Neg(x) }"
    with pytest.raises(InputError, match=r"'y' depends on random numbers from node 'r_node'"):
        trtsmith.export(models.save(text), "m.onnx")
    notes = trtsmith.export("model.onnx", "m.onnx", allow_random=True).verification.notes
    assert notes == ("Output 'y' is random: only its shape is checked.",)


def test_a_warning_that_means_a_wrong_engine_is_an_error():
    """The graph goes straight to the builder, as `build` would have refused it earlier."""
    from trtsmith.compile.builder import Builder
    from trtsmith.formats.options.groups import BuilderSettings

    text = "(float[2,4] x) => (float[2,4] y) { q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }"
    with (
        Builder(BuilderSettings(), None) as builder,
        pytest.raises(BuildError, match="Defaulting to INT8"),
    ):
        builder.build(models.graph(text, s=0.1, z=np.uint8(0)), ())


def test_a_usage_error_is_also_json(cli):
    assert "--bogus" in cli("run", "--bogus", "--json", status=2).json["error"]["message"]


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_graph_that_only_tensorrt_can_run_is_judged_by_its_engine_or_not_at_all(cli, on_gpu):
    """TensorRT goes by an operator's name alone, whatever its domain."""
    text = "(float[N,16] x) => (float[N,16] y) { m = MatMul(x, w)  y = acme.Relu(m) }"
    model = models.proto(text, w=(w := random(16, 16)))
    model.opset_import.add(domain="acme", version=1)
    onnx.save(model, "model.onnx")
    np.save("x.npy", x := random(6, 16))
    np.save("y.npy", np.maximum(x @ w, 0))
    options = "--batch=1:2:4", "--data=x.npy", "--reference=y.npy"
    done = cli(
        "build", "model.onnx", "-o", "m.engine", *options, gpu=on_gpu, status=0 if on_gpu else 3
    )
    assert (
        ("PASSED: the engine ran" in done.stdout)
        if on_gpu
        else ("Only an engine can run" in done.stderr)
    )


@pytest.mark.parametrize(
    ("test", "last", "builds"),
    [("Less(i, last)", 4, True), ("Less(i, last)", 2, False), ("Less(m, nil)", 4, False)],
)
def test_a_loop_that_collects_must_run_to_its_limit(test, last, builds):
    text = f"""(float[3] x) => (float[K,3] y) {{ y = Loop(five, go) <body = b(int64 i, bool c) => (bool on, float[3] o) {{
        m = ReduceMin<keepdims=0>(x)  on = {test}  f = Cast<to=1>(i)  o = Mul(x, f) }}> }}"""
    source = models.save(text, five=5, go=True, last=last, nil=9.0)
    with contextlib.nullcontext() if builds else pytest.raises(BuildError, match="would pad them"):
        assert trtsmith.build(source, "m.engine", targets=["sm86"]).outputs[0].shape == (5, 3)
