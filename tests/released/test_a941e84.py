"""What this release showed and stored still works. Its plan is only a header here."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import surface

import trtsmith
from trtsmith.formats.planfile import PlanFile
from trtsmith.verification.without_source import samples_of

STORED = Path(__file__).parents[1] / "fixtures/a941e84"


@pytest.fixture(autouse=True)
def copied():
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    Path("m.onnx.bin").rename("m.onnx")


def test_every_name_that_its_docs_show_is_still_there(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert set((STORED / "surface.txt").read_text().splitlines()) - surface.surface() == set()


def test_its_engine_keeps_its_command_and_its_samples():
    plan = PlanFile.read(Path("m.engine"))
    assert f"--std 2.0 --data {Path('photos').absolute()}" in plan.rebuild_command
    reference = samples_of(plan.path, plan.manifest).reference
    assert reference.real_samples and reference.check(trtsmith.load("m.onnx"), 1e-2).passed


def test_packaging_it_ships_neither_its_data_nor_its_paths():
    packaged = trtsmith.package("m.engine", "repository")
    assert "no samples that may be shipped" in packaged.notes[-1]
    assert not (packaged.path / "model.engine.samples").exists()
    assert "/tmp/project" not in (packaged.path / "model.engine.json").read_text()


def test_its_exported_file_gives_the_answers_that_it_gave():
    now = trtsmith.run("m.onnx", "photos", "now.json").answers
    then = json.loads(Path("answers.json").read_text())
    assert [list(each) for each in now] == [list(each) for each in then]
    np.testing.assert_allclose([each["y"] for each in now], [each["y"] for each in then], atol=1e-3)
