"""Where an engine takes its weights from, on the stand-in driver. No real refit is run here."""

import dataclasses
import json
import shutil
from pathlib import Path

import models
import pytest
import stand_in_tensorrt

import trtsmith
from trtsmith.formats.planfile import weights_hash

PLAN, MANIFEST, WEIGHTS = map(Path, ("m.engine", "m.engine.json", "m.engine.onnx"))
X = models.random(2, 16)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("refit")
    source = models.mlp(folder / "model.onnx", batch=2)
    stand_in_tensorrt.build(source, folder / PLAN, precision="fp32")
    return folder


@pytest.fixture
def arrange(built, stand_in, monkeypatch):
    """Lay out a refittable plan, with its own graph beside it."""

    def lay_out(stripped, manifest):
        shutil.copytree(built, ".", dirs_exist_ok=True)
        shutil.copy("given.onnx", WEIGHTS)
        plans, content = stand_in_tensorrt.PLANS, PLAN.read_bytes()
        changed = dataclasses.replace(plans[content], refittable=True, stripped=stripped)
        monkeypatch.setitem(plans, content, changed)
        if not manifest:
            MANIFEST.unlink()
        elif stripped:
            recorded = {"stripped_weights": weights_hash(WEIGHTS)}
            MANIFEST.write_text(json.dumps(json.loads(MANIFEST.read_text()) | recorded))

    return lay_out


def assert_own_weights():
    with trtsmith.load(PLAN) as engine:
        assert models.error(engine(X)["y"], models.reference("model.onnx", x=X)["y"]) < 1e-6


def change_a_weight():
    graph = bytearray(WEIGHTS.read_bytes())
    at = graph.index(models.random(32, seed=2, scale=0.1).tobytes())
    graph[at : at + 128] = bytes(128)
    WEIGHTS.write_bytes(graph)


@pytest.mark.parametrize("manifest", [True, False])
def test_a_whole_plan_ignores_the_graph_beside_it(arrange, caplog, manifest):
    arrange(stripped=False, manifest=manifest)
    change_a_weight()
    assert_own_weights()
    assert not caplog.messages


def test_a_stripped_plan_takes_only_the_recorded_weights(arrange, caplog):
    arrange(stripped=True, manifest=True)
    assert_own_weights()
    assert not caplog.messages
    for spoil in (change_a_weight, WEIGHTS.unlink):
        spoil()
        with pytest.raises(trtsmith.InputError, match="missing or has changed"):
            trtsmith.load(PLAN)


def test_a_stripped_plan_without_a_manifest_warns_or_is_refused(arrange, caplog):
    arrange(stripped=True, manifest=False)
    assert_own_weights()
    assert "'m.engine.onnx' are unchecked" in caplog.text
    models.mlp(WEIGHTS, b1=models.random(1))
    with pytest.raises(trtsmith.InputError, match="do not fit the engine"):
        trtsmith.load(PLAN)
    WEIGHTS.unlink()
    with pytest.raises(trtsmith.InputError, match="no weights of its own"):
        trtsmith.load(PLAN)


@pytest.mark.parametrize("stripped", [True, False])
def test_a_tensorrt_that_cannot_tell_says_so(arrange, stand_in, caplog, stripped):
    stand_in.has_statistics = False
    arrange(stripped, manifest=False)
    if not stripped:
        WEIGHTS.unlink()
    assert_own_weights()
    assert "cannot tell whether the plan is stripped" in caplog.text
    assert ("unchecked" in caplog.text) == stripped
