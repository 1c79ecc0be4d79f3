import platform
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trtsmith import __version__
from trtsmith.core.files import PathLike
from trtsmith.formats.options.commands import DoctorSpec
from trtsmith.formats.options.options import takes
from trtsmith.runtime.machine import probes
from trtsmith.runtime.machine.conflicts import Problem, problems
from trtsmith.runtime.machine.self_tests import FAILED, SelfTest
from trtsmith.runtime.machine.survey import MODULES, Survey, run_for_json, survey

# `python -m` would import from the current folder.
_START = "import sys; sys.path[:] = filter(None, sys.path); import trtsmith.__main__ as m; m.main()"


@dataclass(frozen=True)
class TrialBuild:
    built: bool
    executed: bool
    detail: str


@dataclass(frozen=True)
class Diagnosis:
    healthy: bool
    found: dict[str, str]
    problems: tuple[Problem, ...]
    trial: TrialBuild
    self_tests: tuple[SelfTest, ...] = ()

    def lines(self) -> Iterator[str]:
        yield from (f"{name:<14}{words}" for name, words in self.found.items())
        for problem in self.problems:
            yield f"\nProblem: {problem.fault}\n  {problem.fix}"
        yield f"\n{self.trial.detail}"
        for each in self.self_tests:
            yield f"{each.model} in {each.precision}: {each.outcome}. {each.detail}"


@takes(DoctorSpec)
def doctor(**options: Any) -> Diagnosis:
    """Say what is installed and what conflicts. Then build a tiny engine, and try to run it."""
    spec, machine = DoctorSpec.of(options), survey()
    found, trial = tuple(problems(machine)), _trial()
    diagnosis = Diagnosis(trial.built and not found, dict(_findings(machine)), found, trial)
    if not spec.self_test:
        return diagnosis
    if not trial.built:
        detail = f"{trial.detail}\nThe self-test was not started. Mend that first."
        return replace(diagnosis, trial=replace(trial, detail=detail))
    return _with_self_tests(diagnosis, spec.self_test)


def _with_self_tests(diagnosis: Diagnosis, page: PathLike) -> Diagnosis:
    from trtsmith.api.self_test import self_tests  # These need more than the standard library.
    from trtsmith.core.staging import Staging
    from trtsmith.report.page import render

    with Staging() as staging:
        path, tests = staging.path(page, ".html", ".htm"), tuple(self_tests())
        healthy = diagnosis.healthy and all(each.outcome != FAILED for each in tests)
        diagnosis = replace(diagnosis, healthy=healthy, self_tests=tests)
        render(path, "self_test.html", diagnosis=diagnosis)
    return diagnosis


def _findings(machine: Survey) -> Iterator[tuple[str, str]]:
    yield "trtsmith", f"{__version__}, Python {platform.python_version()}, {machine.platform}"
    driver, runtime = machine.driver, machine.onnxruntime
    gpus = [
        f"{g['name']}, compute capability {g['target'][2:-1]}.{g['target'][-1]}"
        for g in driver.get("gpus", ())
    ]
    yield "GPU", "; ".join(gpus) or "none"
    yield "Driver", "none" if "error" in driver else driver["version"] or "of unknown version"
    bindings = machine.packages.get("cuda-bindings", "not installed")
    yield "CUDA", f"driver {driver.get('cuda', 'none')}, cuda-bindings {bindings}"
    wheels = (version for name, version in machine.packages.items() if "nvidia-cudnn-cu" in name)
    yield "cuDNN", machine.cudnn.get("version") or next(wheels, "not found; TensorRT needs none")
    loads = "broken" if "error" in runtime else f"{runtime['version']}, loads "
    yield "ONNX Runtime", loads + ", ".join(runtime.get("load", ()))
    for module, (title, _) in MODULES.items():
        probed = machine.modules.get(module, {"version": "not installed"})
        if module != "typer":
            yield title, probed.get("version", "broken")
    yield "Keras", machine.packages.get("keras", "not installed")


def _trial() -> TrialBuild:
    try:
        with tempfile.TemporaryDirectory("-trtsmith") as folder:
            (model := Path(folder, "tiny.onnx")).write_bytes(probes.TINY_MODEL)
            result = run_for_json(
                "-c", _START, "build", str(model), "-o", f"{folder}/tiny.engine", "--json"
            )
    except OSError as failure:
        result = {"error": str(failure)}
    if error := result.get("error"):
        words = error["message"] if isinstance(error, dict) else error
        return TrialBuild(False, False, f"A tiny engine could not be built and checked: {words}")
    executed, ran_on = (result["verification"][key] for key in ("engine_executed", "ran_on"))
    ran = f"and ran rightly on {ran_on}" if executed else "but not run: there is no GPU for it"
    return TrialBuild(True, executed, f"A tiny engine was built with {result['tensorrt']}, {ran}.")
