import sys
from dataclasses import replace
from pathlib import Path

import pytest

from trtsmith.runtime.machine.conflicts import problems
from trtsmith.runtime.machine.platforms import platform_kind
from trtsmith.runtime.machine.survey import Survey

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


def on(platform, packages=(), modules=WELL, **more):
    return replace(machine(packages, **more), platform=platform, modules=modules)


PROPER = WELL | {"tensorrt": {}}


@pytest.mark.parametrize(
    ("survey", "fix"),
    [
        (on("Jetson", target="sm87"), "venv --system-site-packages"),
        (on("Jetson", {"cuda-bindings": "13.1"}, PROPER, cuda="12.6"), "install 'cuda-bindings==12.*'"),
        (on("Jetson", {"onnxruntime": "1.23.2"}, PROPER), "!=1.23.*"),
        (on("WSL", {"cuda-bindings": "13.1"}, cuda="12.6"), "never inside WSL"),
        (on("Windows", {"cuda-bindings": "13.1"}, cuda="12.6"), "Windows driver 580"),
        (on("Linux", target="sm90", cuda="12.6"), "install tensorrt-cu12"),
    ],
)  # fmt: skip
def test_the_command_suits_the_platform(survey, fix):
    (problem,) = problems(survey)
    assert fix in problem.fix


@pytest.mark.parametrize(
    ("release", "kind"), [("5.15.148-tegra", "Jetson"), ("6.6.87-microsoft-standard-WSL2", "WSL")]
)
def test_the_platform_is_recognised(monkeypatch, release, kind):
    monkeypatch.setattr("platform.release", lambda: release)
    assert platform_kind() == kind


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_self_test_writes_one_page(cli, on_gpu):
    found = cli(
        "doctor", "--self-test", "page.html", "--json", status=3, gpu=on_gpu, **hiding(*HEAVY)
    ).json
    outcomes = [each["outcome"] for each in found["self_tests"]]
    assert set(outcomes) - {"not supported"} == {"passed" if on_gpu else "built, but not run"}
    assert f"{outcomes.count('passed')} of 7 engines ran" in Path("page.html").read_text()
