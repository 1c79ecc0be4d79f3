"""The known ways in which an installation goes wrong, each with the command that mends it."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from trtsmith.core import commands
from trtsmith.runtime.machine.platforms import JETSON, WINDOWS, WSL
from trtsmith.runtime.machine.survey import MODULES, Survey

_PIP = f"{commands.quote(sys.executable)} -m pip"
_NEEDED = ("numpy", "onnx", "onnxscript", "typer")
_LEAST_DRIVER = {12: 525, 13: 580}  # By CUDA's major version.
_RTX_CARDS = ("sm75", "sm86", "sm89", "sm120", "sm121")


@dataclass(frozen=True)
class Problem:
    fault: str
    fix: str


def _install(requirement: str) -> str:
    return f"{_PIP} install {commands.quote(requirement)}"


# The GPU builds on PyPI are not for a Jetson, and these releases abort on some Orins.
_ABORTING = ("1.21", "1.22", "1.23", "1.24")
_JETSON_RUNTIME = _install("onnxruntime>=1.20," + ",".join(f"!={each}.*" for each in _ABORTING))


def problems(machine: Survey) -> list[Problem]:
    checks = (
        _broken,
        _two_runtimes,
        _mixed_cuda,
        _old_driver,
        _no_fit_tensorrt,
        _capped_onnx,
        _aborting_runtime,
    )
    return [problem for check in checks for problem in check(machine)]


def _broken(machine: Survey) -> Iterator[Problem]:
    probed, runtime = machine.modules | {"onnxruntime": machine.onnxruntime}, machine.onnxruntime
    for module, (title, pip) in (
        MODULES | {"onnxruntime": ("ONNX Runtime", "onnxruntime")}
    ).items():
        if error := probed.get(module, {}).get("error"):
            fix = f"{_PIP} install --force-reinstall {pip}"
            if (machine.platform, module) == (JETSON, "tensorrt"):
                fix = "sudo apt install --reinstall python3-libnvinfer"
            yield Problem(f"{title} cannot be imported: {error}", fix)
        elif module in _NEEDED and module not in probed:
            yield Problem(f"{title} is not installed.", f"{_PIP} install {pip}")
    idle = set(runtime.get("listed", ())) - set(runtime.get("load", ()))
    if "CUDAExecutionProvider" in idle and machine.driver.get("gpus"):
        yield Problem(
            "ONNX Runtime lists its CUDA provider, which does not load, so it runs on the CPU.",
            _JETSON_RUNTIME
            if machine.platform == JETSON
            else _install("onnxruntime-gpu[cuda,cudnn]"),
        )


def _two_runtimes(machine: Survey) -> Iterator[Problem]:
    if {"onnxruntime", "onnxruntime-gpu"} <= machine.packages.keys():
        yield Problem(
            "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's files.",
            f"{_PIP} uninstall -y onnxruntime onnxruntime-gpu && "
            + (_JETSON_RUNTIME if machine.platform == JETSON else _install("onnxruntime-gpu")),
        )


def _by_cuda(machine: Survey) -> dict[int, list[str]]:
    """Group packages by CUDA version: 12 is in their names, and 13 often only in versions."""
    found: dict[int, list[str]] = {}
    for name, version in sorted(machine.packages.items()):
        versioned = name in ("cuda-bindings", "cuda-toolkit", "nvidia-cuda-runtime")
        pattern, text = (r"^(1[23])\.", version) if versioned else (r"cu(?:da)?(1[23])(x|\b)", name)
        if match := re.search(pattern, text):
            found.setdefault(int(match[1]), []).append(name)
    return found


def _driver_major(machine: Survey) -> int | None:
    return int(machine.driver["cuda"].partition(".")[0]) if machine.driver.get("gpus") else None


def _mixed_cuda(machine: Survey) -> Iterator[Problem]:
    if len(packages := _by_cuda(machine)) > 1:
        commonest = max(packages, key=lambda major: len(packages[major]))
        keep = 12 if _driver_major(machine) == 12 else commonest
        others = packages[25 - keep]
        again = [
            re.sub(r"(cu(da)?)1[23]", rf"\g<1>{keep}", name)
            for name in others
            if "tensorrt" in name or "cupy" in name
        ]
        if "cuda-bindings" in others:
            again.append(commands.quote(f"cuda-bindings=={keep}.*"))
        yield Problem(
            f"Packages for CUDA 12 ({', '.join(packages[12][:3])}) are mixed with packages for "
            f"CUDA 13 ({', '.join(packages[13][:3])}).",
            f"{_PIP} uninstall -y {' '.join(others)}"
            + (f" && {_PIP} install {' '.join(again)}" if again else ""),
        )


def _old_driver(machine: Survey) -> Iterator[Problem]:
    major, wanted = _driver_major(machine), max(_by_cuda(machine), default=12)
    if major is not None and major < wanted:
        yield Problem(
            f"The driver supports CUDA {machine.driver['cuda']}, and the packages need {wanted}. "
            f"That takes driver {_LEAST_DRIVER[wanted]} or later.",
            _newer_driver(machine, _LEAST_DRIVER[wanted]),
        )


def _newer_driver(machine: Survey, least: int) -> str:
    if machine.platform == JETSON:  # Its driver comes with JetPack, so the packages must follow.
        return _install(f"cuda-bindings=={_driver_major(machine)}.*")
    if machine.platform in (WINDOWS, WSL):
        where = " on Windows itself, never inside WSL" if machine.platform == WSL else ""
        return f"Install NVIDIA's Windows driver {least} or later{where}."
    return f"sudo apt install nvidia-driver-{least}  # Or your system's like."


def _tensorrt_proper(machine: Survey) -> str:
    """The plain name takes the build for the newest CUDA, whatever the driver."""
    return _install("tensorrt-cu12" if _driver_major(machine) == 12 else "tensorrt")


def _no_fit_tensorrt(machine: Survey) -> Iterator[Problem]:
    gpu = next(iter(machine.driver.get("gpus", ())), None)
    unlisted = gpu is not None and gpu["target"] not in _RTX_CARDS
    if "tensorrt" in machine.modules and gpu:
        return
    if machine.platform == JETSON:
        if "tensorrt" not in machine.modules:
            yield Problem(
                "This Python does not see JetPack's TensorRT, and pip has none for a Jetson.",
                "sudo apt install nvidia-jetpack && python3 -m venv --system-site-packages "
                + commands.quote(sys.prefix if sys.prefix != sys.base_prefix else ".venv"),
            )
    elif "tensorrt_rtx" not in machine.modules:
        fault = "No TensorRT is installed." if gpu else "With no GPU, only TensorRT-RTX can build."
        yield Problem(fault, _tensorrt_proper(machine) if unlisted else _install("tensorrt-rtx"))
    elif gpu and unlisted:
        yield Problem(
            f"NVIDIA does not list the {gpu['name']} ({gpu['target']}) for TensorRT-RTX, and from "
            "1.7 on it refuses to load engines on such cards.",
            _tensorrt_proper(machine),
        )


def _capped_onnx(machine: Survey) -> Iterator[Problem]:
    version = tuple(map(int, re.findall(r"\d+", machine.packages.get("onnx", ""))[:2]))
    if "paddle2onnx" in machine.packages and version > (1, 17):
        yield Problem(
            f"paddle2onnx takes onnx up to 1.17, and {machine.packages['onnx']} is installed. "
            "To keep that, give Paddle an environment of its own, and name it with --python.",
            _install("onnx==1.17.*"),
        )


def _aborting_runtime(machine: Survey) -> Iterator[Problem]:
    version = machine.packages.get("onnxruntime", "")
    if machine.platform == JETSON and version[:4] in _ABORTING:
        yield Problem(f"ONNX Runtime {version} aborts on some Orins.", _JETSON_RUNTIME)
