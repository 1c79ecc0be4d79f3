"""Each function here loads something that may be broken, so it runs in a process of its own.

Run as a script, this prints one function's result as JSON.
"""

import ctypes
import importlib
import json
import sys
from typing import Any

# y = Neg(x) on four floats, at opset 13.
TINY_MODEL = bytes.fromhex(
    "08073a320a0b0a017812017922034e65671201675a0f0a0178120a0a08080112040a020804620f0a0179120a0a0808"
    "0112040a0208044202100d"
)


def _library(linux: str, windows: str) -> ctypes.CDLL:
    return ctypes.CDLL(windows if sys.platform == "win32" else linux)


def driver() -> dict[str, Any]:
    cuda = _library("libcuda.so.1", "nvcuda.dll")

    def number(function: Any, *more: int) -> int:
        if status := function(ctypes.byref(value := ctypes.c_int()), *more):
            raise OSError(f"{function.__name__} gave CUDA error {status}")
        return value.value

    version = number(cuda.cuDriverGetVersion)
    gpus = []
    for index in range(0 if cuda.cuInit(0) else number(cuda.cuDeviceGetCount)):
        device, name = number(cuda.cuDeviceGet, index), ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, 256, device)
        major, minor = (number(cuda.cuDeviceGetAttribute, which, device) for which in (75, 76))
        gpus.append({"name": name.value.decode(), "target": f"sm{major}{minor}"})
    supported = f"{version // 1000}.{version % 1000 // 10}"
    return {"cuda": supported, "gpus": gpus, "version": _release()}


def _release() -> str | None:
    try:
        nvml = _library("libnvidia-ml.so.1", "nvml.dll")
    except OSError:
        return None
    text = ctypes.create_string_buffer(80)
    failed = nvml.nvmlInit_v2() or nvml.nvmlSystemGetDriverVersion(text, 80)
    return None if failed else text.value.decode()


def cudnn() -> dict[str, Any]:
    version = _library("libcudnn.so.9", "cudnn64_9.dll").cudnnGetVersion()
    return {"version": f"{version // 10000}.{version % 10000 // 100}.{version % 100}"}


def module(name: str) -> dict[str, Any]:
    return {"version": str(getattr(importlib.import_module(name), "__version__", ""))}


def providers() -> dict[str, Any]:
    """Try each, as ONNX Runtime lists providers whose libraries it then cannot load."""
    runtime = importlib.import_module("onnxruntime")
    listed = [name for name in runtime.get_available_providers() if "Azure" not in name]

    def loads(name: str) -> bool:
        try:
            return name in runtime.InferenceSession(TINY_MODEL, providers=[name]).get_providers()
        except Exception:
            return False

    return {"version": runtime.__version__, "listed": listed, "load": list(filter(loads, listed))}


if __name__ == "__main__":
    del sys.path[0]  # This folder.
    try:
        found = globals()[sys.argv[1]](*sys.argv[2:])
    except Exception as error:
        found = {"error": f"{type(error).__name__}: {error}"}
    print("\n" + json.dumps(found))
