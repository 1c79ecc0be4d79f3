"""What `load` does before it trusts an engine."""

import dataclasses
import json
import shutil
from pathlib import Path

import models
import numpy as np
import pytest
import stand_in_tensorrt

import trtsmith
from trtsmith import InputError, ToleranceError
from trtsmith.verification import without_source

OPTIONS = dict(batch="1:2:4", precision="fp32", exact_budget=0, targets="sm86")
X = models.random(2, 16)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unproven")
    stand_in_tensorrt.build(models.mlp(folder / "m.onnx"), folder / "m.engine", False, **OPTIONS)
    (plugin := folder / "extra.py").write_text("open('ran', 'w').close()")
    source = models.mlp(folder / "p.onnx", b1=models.random(32, seed=4))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)  # The plugin writes there.
        stand_in_tensorrt.build(source, folder / "p.engine", plugins=plugin, **OPTIONS)
    return folder


@pytest.fixture
def checks(built, monkeypatch):
    """Copies the engines here, and lists the checks that run."""
    shutil.copytree(built, ".", dirs_exist_ok=True)
    Path("ran").unlink(missing_ok=True)
    ran, real = [], without_source.check
    monkeypatch.setattr(without_source, "check", lambda *a: ran.append(a) or real(*a))
    return ran


def is_executed(plan="m.engine"):
    return json.loads(Path(f"{plan}.json").read_text())["verification"]["engine_executed"]


def test_the_stored_samples_run_once(checks, stand_in):
    unproven = Path("m.engine.json").read_bytes()
    with trtsmith.load("m.engine") as engine:
        assert models.error(engine(X)["y"], models.reference("m.onnx", x=X)["y"]) < 1e-5
    assert is_executed()
    Path("m.engine.json").write_bytes(unproven)  # As in a folder that cannot be written.
    trtsmith.load("m.engine").close()
    assert len(checks) == 1


def test_an_engine_that_misses_is_refused_every_time(checks, stand_in, monkeypatch):
    plan = Path("m.engine").read_bytes()
    wrong = dataclasses.replace(stand_in_tensorrt.PLANS[plan], graph=Path("p.onnx").read_bytes())
    monkeypatch.setitem(stand_in_tensorrt.PLANS, plan, wrong)
    for job in (lambda: trtsmith.load("m.engine"), lambda: trtsmith.run("m.engine", X, "o.json")):
        with pytest.raises(ToleranceError, match=r"is wrong on it. Output 'y' misses"):
            job()
    assert not is_executed() and not Path("o.json").exists()


def test_a_packaged_engine_brings_its_samples(checks, request):
    packaged = trtsmith.package("m.engine", "repository")
    assert "never been executed" in packaged.notes[-1]
    request.getfixturevalue("stand_in")
    trtsmith.load(packaged.path / "model.engine").close()
    assert len(checks) == 1


def test_foreign_samples_are_refused_and_missing_ones_named(checks, stand_in, caplog):
    shutil.copyfile("p.engine.samples", "m.engine.samples")
    with pytest.raises(InputError, match="belongs to another build"):
        trtsmith.load("m.engine")
    Path("m.engine.samples").unlink()
    trtsmith.load("m.engine").close()
    assert "has never been executed" in caplog.text


@pytest.mark.parametrize("by_name", [True, False])
def test_a_plugin_runs_only_if_the_caller_opts_in(checks, stand_in, monkeypatch, by_name):
    with pytest.raises(InputError, match=r"plugins 'extra.py', which can run any code"):
        trtsmith.load("p.engine")
    assert not Path("ran").exists()
    if not by_name:
        monkeypatch.setenv("TRTSMITH_ALLOW_HOST_CODE", "1")
    trtsmith.load("p.engine", plugins=["extra.py"] * by_name).close()
    assert Path("ran").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("is_right", [True, False])
def test_on_a_gpu_the_first_load_decides(cli, is_right):
    np.save("x.npy", models.random(8, 16))
    for name, seed in (("m", 2), ("other", 5)):
        source = models.mlp(f"{name}.onnx", b1=models.random(32, seed=seed))
        cli("build", source, "-o", f"{name}.engine", "--batch=1:2:4", "--data=x.npy")
    assert not is_executed()
    if is_right:
        trtsmith.load("m.engine").close()
        assert is_executed()
        return
    shutil.copyfile("other.engine", "m.engine")
    own, other = (json.loads(Path(f"{name}.engine.json").read_text()) for name in ("m", "other"))
    Path("m.engine.json").write_text(json.dumps(own | {"plan": other["plan"]}))
    assert "is wrong on it" in cli("run", "m.engine", "--data=x.npy", "-o", "o.json", gpu=True, status=1).stderr  # fmt: skip
