"""What this machine has."""

import concurrent.futures
import importlib.metadata
import importlib.util
import json
import re
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from trtsmith.runtime.machine import probes
from trtsmith.runtime.machine.platforms import platform_kind

_SECONDS = 120
# By module: what to call it, and the packages that install it.
MODULES = {
    "tensorrt": ("TensorRT", "tensorrt"),
    "tensorrt_rtx": ("TensorRT-RTX", "tensorrt-rtx"),
    "onnx": ("onnx", "onnx"),
    "onnxscript": ("onnxscript", "onnxscript"),
    "numpy": ("NumPy", "numpy"),
    "typer": ("typer", "typer rich"),
    "torch": ("PyTorch", "torch"),
    "paddle": ("Paddle", "paddlepaddle setuptools"),
    "paddle2onnx": ("paddle2onnx", "paddle2onnx packaging"),
    "tensorflow": ("TensorFlow", "tensorflow"),
    "tf2onnx": ("tf2onnx", "tf2onnx"),
}


@dataclass(frozen=True)
class Survey:
    """Each probe's findings, or its `error`. A module that is not installed is left out."""

    packages: dict[str, str]
    driver: dict[str, Any]
    cudnn: dict[str, Any]
    onnxruntime: dict[str, Any]
    modules: dict[str, dict[str, Any]]
    platform: str = "Linux"


def run_for_json(*arguments: str) -> dict[str, Any]:
    """Run Python, and read the JSON that ends its output."""
    try:
        done = subprocess.run(
            [sys.executable, *arguments],
            capture_output=True,
            timeout=_SECONDS,
            stdin=subprocess.DEVNULL,
        )
    except subprocess.TimeoutExpired:
        return {"error": f"it did not finish in {_SECONDS} s"}
    text = "\n" + done.stdout.decode(errors="replace")
    try:
        return json.loads(text[text.rindex("\n{") :])
    except ValueError:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return {"error": f"it ended with status {done.returncode}. {said}".strip()}


def _is_there(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def _distributions() -> dict[str, importlib.metadata.Distribution]:
    found = ((each.metadata["Name"], each) for each in importlib.metadata.distributions())
    return {re.sub("[_.]", "-", name).lower(): each for name, each in found if name}


def installed_packages() -> dict[str, str]:
    return {name: each.version for name, each in _distributions().items()}


def editable_packages() -> set[str]:
    origins = (
        (n, each.read_text("direct_url.json") or "{}") for n, each in _distributions().items()
    )
    return {name for name, text in origins if json.loads(text).get("dir_info", {}).get("editable")}


def survey() -> Survey:
    modules = list(filter(_is_there, MODULES))
    calls = [["driver"], ["cudnn"], ["providers"], *(["module", name] for name in modules)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        driver, cudnn, runtime, *rest = pool.map(lambda c: run_for_json(probes.__file__, *c), calls)
    return Survey(
        installed_packages(),
        driver,
        cudnn,
        runtime,
        dict(zip(modules, rest, strict=True)),
        platform_kind(),
    )
