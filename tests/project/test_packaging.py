import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import models
import numpy as np
import pytest

import trtsmith

ROOT = Path(__file__).parents[2]


def test_the_wheel_works_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", "dist", ROOT], check=True)
    (wheel,) = Path("dist").glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", "site", wheel], check=True)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "CUDA_VISIBLE_DEVICES": ""}
    where = [sys.executable, "-c", "import trtsmith; print(trtsmith.__file__)"]
    assert subprocess.check_output(where, env=environment, text=True).startswith(str(tmp_path))
    command = ["site/bin/trtsmith", "build", models.mlp(), "-o", "m.engine", "--batch", "2"]
    assert "PASSED" in subprocess.check_output(command, env=environment, text=True)


def test_the_base_install_pulls_in_no_framework():
    found, pending = set(), ["trtsmith"]
    while pending:
        for requirement in importlib.metadata.requires(pending.pop()) or ():
            name = re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")
            if "extra" not in requirement and name not in found:
                found.add(name)
                pending += [name] * any(importlib.metadata.distributions(name=name))
    assert "onnxruntime" in found
    assert not found & {"torch", "tensorflow", "paddlepaddle", "pycuda", "tensorrt", "tensorrt-rtx"}


@pytest.mark.network
def test_the_install_that_only_runs_engines_is_small_and_enough():
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", "site"]
    subprocess.run([*pip, "-r", ROOT / "requirements-run.txt"], check=True)
    subprocess.run([*pip, "--no-deps", ROOT], check=True)
    assert sum(file.stat().st_size for file in Path("site").rglob("*") if file.is_file()) < 120e6
    assert not list(Path("site").glob("onnx*"))
    trtsmith.build(models.mlp(), "m.engine", batch=2, targets="sm86")
    np.save("x.npy", models.random(2, 16))
    alone = {"PYTHONPATH": str(Path("site").absolute()), "CUDA_VISIBLE_DEVICES": ""}
    for words in ("verify m.engine", "run m.engine --data x.npy -o y.npz"):
        command = [sys.executable, "-S", "-m", "trtsmith", *words.split()]
        done = subprocess.run(command, env=alone, capture_output=True, text=True)
        assert "needs an NVIDIA GPU" in done.stderr
