import sys
from pathlib import Path

import pytest

from trtsmith.machine.conflicts import problems
from trtsmith.machine.survey import Survey

WELL = dict.fromkeys(("numpy", "onnx", "onnxscript", "typer", "tensorrt_rtx"), {})  # noqa: RUF024
CPU = {"version": "1", "listed": ["CPUExecutionProvider"], "load": ["CPUExecutionProvider"]}


def machine(packages=(), target="sm86", cuda="13.0", runtime=CPU):
    driver = {"cuda": cuda, "gpus": [{"name": "card", "target": target}]}
    return Survey(dict(packages), driver, {}, runtime, WELL)


@pytest.mark.parametrize(
    ("survey", "fault", "fix"),
    [
        (machine({"onnxruntime": "1", "onnxruntime-gpu": "1"}), "both installed", "uninstall -y onnxruntime onnxruntime-gpu"),
        (machine({"cupy-cuda12x": "1", "tensorrt-rtx-cu13": "1", "cuda-bindings": "13.1"}), "mixed", "install cupy-cuda13x"),
        (machine({"tensorrt-rtx-cu13": "1"}, cuda="12.4"), "driver 580 or later", "nvidia-driver-580"),
        (machine(target="sm90"), "does not list the card", "install tensorrt"),
        (machine({"paddle2onnx": "2.1", "onnx": "1.20.0"}), "up to 1.17", "onnx==1.17.*"),
        (machine(runtime=CPU | {"listed": ["CUDAExecutionProvider"]}), "runs on the CPU", "[cuda,cudnn]"),
    ],
)  # fmt: skip
def test_each_known_conflict_comes_with_its_command(survey, fault, fix):
    (problem,) = problems(survey)
    assert fault in problem.fault
    assert fix in problem.fix


def hiding(*modules):
    for name in modules:
        Path(f"{name}.py").write_text(
            "import os; os.abort()" if name == "onnx" else "raise ImportError('gone')"
        )
    return {"PYTHONPATH": ":".join([str(Path.cwd()), *sys.path])}


HEAVY = ("torch", "paddle", "paddle2onnx", "tensorflow", "tf2onnx")  # Slow to import.


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_it_ends_by_building_an_engine(cli, on_gpu):
    found = cli("doctor", "--json", status=3, gpu=on_gpu, **hiding(*HEAVY)).json
    assert (found["trial"]["built"], found["trial"]["executed"]) == (True, on_gpu)
    assert "CPUExecutionProvider" in found["found"]["ONNX Runtime"]
    assert ("compute capability" in found["found"]["GPU"]) == on_gpu


@pytest.mark.parametrize("more", [(), ("typer", "rich")])
def test_it_works_when_everything_else_is_broken(cli, more):
    broken = hiding(*HEAVY, "numpy", "onnx", "onnxruntime", "tensorrt_rtx", *more)
    text = cli("doctor", status=3, **broken).stdout
    assert "NumPy cannot be imported: ImportError: gone" in text
    assert "onnx cannot be imported: it ended with status -6" in text
    assert "could not be built" in text
