import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import models
import numpy as np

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


def test_the_install_that_only_runs_engines_is_small_and_enough():
    pending, files, modules = (
        re.findall(r"(?m)^[\w-]+", (ROOT / "requirements-run.txt").read_text()),
        set(),
        set(),
    )
    for name in pending:
        for distribution in importlib.metadata.distributions(name=name):
            files |= {file.locate() for file in distribution.files if file.suffix != ".pyc"}
            modules |= {file.parts[0].partition(".")[0] for file in distribution.files}
            needs = (
                re.match(r"[\w.-]+", r)[0] for r in distribution.requires or () if "extra" not in r
            )
            pending += set(needs) - set(pending)
    files |= set((ROOT / "src").rglob("*.py"))
    assert sum(file.stat().st_size for file in files) < 120e6
    others = set(importlib.metadata.packages_distributions()) - modules - {"trtsmith"}
    hidden = [
        name for name in others if "tensorrt" not in name and name not in sys.stdlib_module_names
    ]
    assert "onnx" in hidden
    start = f"import sys; sys.modules.update(dict.fromkeys({hidden})); import trtsmith.__main__ as m; m.main()"
    trtsmith.build(models.mlp(), "m.engine", batch=2, targets="sm86")
    np.save("x.npy", models.random(2, 16))
    for words in ("verify m.engine", "run m.engine --data x.npy -o y.npz"):
        done = subprocess.run(
            [sys.executable, "-c", start, *words.split()],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True,
        )  # fmt: skip
        assert "needs an NVIDIA GPU" in done.stderr
