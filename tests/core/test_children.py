"""Child processes, and the folders that they import from."""

import subprocess
import sys
from pathlib import Path

import models
import pytest

import trtsmith
from trtsmith.core.children import Child

SHADOWED = ("json", "types", "enum", "operator", "pickle", "numpy", "typer", "tensorrt", "trtsmith")


def plant(names):
    for name in names:
        Path(f"{name}.py").write_text("open('ran', 'w').close()\n")


@pytest.mark.parametrize("words", ["build model.onnx -o m.engine --batch 2", "doctor"])
def test_nothing_is_imported_from_the_current_folder(words):
    models.mlp()
    plant(SHADOWED)
    start = "import sys; del sys.path[0]; from trtsmith.__main__ import main; main()"
    done = subprocess.run([sys.executable, "-c", start, *words.split()], capture_output=True)
    assert b"built with" in done.stdout.lower(), done.stderr
    assert not Path("ran").exists()


def test_nor_when_python_runs_the_package(cli):
    plant(["json", "pickle", "numpy", "typer"])
    cli("build", models.mlp(), "-o", "m.engine", "--batch", "2")
    assert not Path("ran").exists()


def test_nor_for_a_caller_whose_own_path_has_that_folder(monkeypatch):
    build = trtsmith.build
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    plant(["faulthandler"])
    assert build(models.mlp(), "m.engine", batch=2, targets=["sm86"]).verification.passed
    assert not Path("ran").exists()


def test_a_call_gets_its_own_answer_after_ones_that_were_only_sent():
    child = Child("The test", trtsmith.TrtsmithError)
    child.send(abs, -1)
    child.send(abs, "no number")
    assert [child.call(abs, -2), child.call(abs, -3)] == [2, 3]
    child.close()
