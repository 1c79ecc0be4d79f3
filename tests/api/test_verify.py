import json
from pathlib import Path

import models
import numpy as np
import pytest
from models import random

import trtsmith
from trtsmith.runtime.onnxruntime import probe


def test_verify_names_the_first_node_that_diverges(cli):
    models.mlp()
    models.mlp("same.onnx")
    models.mlp("other.onnx", b1=random(32, seed=9))
    command = "verify", "model.onnx", "same.onnx", "other.onnx", "--batch", "1:2:4"
    result = cli(*command, "--json", status=1).json
    assert (result["passed"], result["first_divergence"]["node"]) == (False, "b_node")
    assert [c["verification"]["passed"] for c in result["candidates"]] == [True, False]
    assert "First divergence: 'b_node' (Add)" in cli(*command, status=1).stdout


def test_locating_works_window_by_window(monkeypatch):
    monkeypatch.setattr(probe, "WINDOW_ELEMENTS", 1)
    result = trtsmith.verify(
        models.mlp(), models.mlp("b.onnx", w2=random(32, 16)), data=random(3, 16)
    )
    assert result.first_divergence.node == "y_node"


def test_a_fault_that_the_cpu_provider_hides_is_found():
    text = """(float[2,8] x) => (float[2,8] y) {{
        h = Cast<to={}>(x)  s = Mul(h, h)  r = Sqrt(s)  y = Cast<to=1>(r)
    }}"""
    wide, half = models.save(text.format(1)), models.save(text.format(10), "half.onnx")
    result = trtsmith.verify(wide, half, data=300 + random(2, 8))
    assert not result.passed
    assert result.first_divergence.node == "s_node"


def test_a_merged_batch_is_a_miss_and_not_a_broadcast():
    right = models.save("(float[N,4] x) => (float[N,4] y) { y = Identity(x) }")
    wrong = models.save(
        "(float[N,4] x) => (float[1,M] y) { y = Reshape(x, s) }", "w.onnx", s=[1, -1]
    )
    (candidate,) = trtsmith.verify(right, wrong, batch="1:2:4").candidates
    assert {case.batch: case.passed for case in candidate.verification.cases} == {
        1: True,
        2: False,
        3: False,
        4: False,
    }


def test_every_real_sample_is_run_at_its_own_size():
    source = models.save("(float[N,T] x) => (float[N,T] y) { y = Relu(x) }")
    clipped = models.save(
        "(float[N,T] x) => (float[N,T] y) { y = Clip(x, a, b) }", "c.onnx", a=0.0, b=9.0
    )
    data = random(20, 7)
    options = {"shapes": {"x": "1:2:3,2:3:8"}, "data": data}
    assert trtsmith.verify(source, clipped, **options).passed
    data[-1, -1] = 99
    (candidate,) = trtsmith.verify(source, clipped, **options).candidates
    assert not candidate.verification.passed
    assert candidate.verification.data.startswith("20 real samples, also cropped")


def test_models_with_other_inputs_are_refused():
    with pytest.raises(trtsmith.InputError, match="different inputs"):
        trtsmith.verify(models.mlp(), models.attention("a.onnx"), batch=1)


@pytest.mark.gpu
def test_verify_finishes_what_a_build_without_a_gpu_left_open(cli):
    cli("build", models.mlp(), "-o", "m.engine", "--batch", "1:2:4")
    done = cli("verify", "model.onnx", "m.engine", gpu=True)
    assert "Engine executed" in done.stdout
    verification = json.loads(Path("m.engine.json").read_text())["verification"]
    assert (verification["engine_executed"], verification["batch_sizes"]) == (True, [1, 2, 3, 4])
    trtsmith.load("m.engine").close()


@pytest.mark.gpu
def test_an_engine_is_bisected_to_the_node_that_overflows():
    source = models.overflowing()
    trtsmith.build(
        source, "m.engine", batch=4, data=random(4, 16, scale=1e-3), keep_wide="*er_node"
    )
    result = trtsmith.verify(source, "m.engine", data=random(4, 16, scale=1e5))
    assert not result.passed
    assert result.first_divergence.node == "a_node"
    assert "bisected" in result.first_divergence.method


@pytest.mark.gpu
def test_an_engine_of_another_model_is_bisected_to_the_changed_node():
    trtsmith.build(models.mlp("other.onnx", b1=np.ones(32)), "m.engine", batch=4)
    assert trtsmith.verify(models.mlp(), "m.engine").first_divergence.node == "b_node"


@pytest.mark.parametrize("data", [None, random(20, 16)])
def test_ruined_scores_are_found_though_each_call_has_one_row(data):
    text, weights = "(float[1,16] x) => (float[1,6] y) { y = MatMul(x, w) }", random(16, 6)
    source = models.save(text, w=weights * ([300] * 4 + [0.1] * 2))
    ruined = models.save(text, "ruined.onnx", w=weights * ([300] * 4 + [0] * 2))
    assert not trtsmith.verify(source, ruined, data=data).passed


def test_a_candidate_that_cannot_run_a_shape_is_a_miss():
    source = models.save("(float[N,4] x) => (float[N,4] y) { y = Identity(x) }")
    fixed = models.save(
        "(float[N,4] x) => (float[N,4] y) { y = Reshape(x, s) }", "f.onnx", s=[2, 4]
    )
    first, second = trtsmith.verify(source, fixed, source, batch="1:2:4").candidates
    assert "y_node" in first.verification.first_miss()
    assert second.verification.passed
