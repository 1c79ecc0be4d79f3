"""The CUDA driver: finding a GPU, and turning every status into an exception."""

import ctypes
import functools
import os
import sys
from dataclasses import dataclass
from typing import Any

from trtsmith.errors import ExecutionError, TrtsmithError, UnavailableError

try:
    from cuda.bindings import driver
except ImportError:  # There is no CUDA on macOS.
    driver = None


def check(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned beside its status."""
    if result[0]:
        raise _error(result[0])
    return result[-1]


def _error(status: Any) -> TrtsmithError:
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        return out_of_memory()
    return ExecutionError(
        f"CUDA failed with {status.name}. Check the GPU with nvidia-smi, and restart the process "
        "if the error repeats."
    )


def out_of_memory() -> UnavailableError:
    return UnavailableError(
        "The GPU is out of memory. Close other engines or programs, or use a smaller range."
    )


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    target: str  # The compute capability, as in "sm90".
    integrated: bool = False  # Whether it shares the machine's memory, as on a Jetson.


@functools.cache
def _start_driver() -> str | None:
    """Why CUDA cannot be used, or None if it can."""
    if driver is None:
        return "cuda-bindings is not installed"
    try:
        (status,) = driver.cuInit(0)
    except Exception:  # cuda-bindings raises several types when the library is absent.
        return "no NVIDIA driver was found"
    return f"the driver reports {status.name}" if status else None


def find_gpu(index: int | None = None) -> Gpu | None:
    """Return the GPU of this index, which must exist; or else the first, if there is one."""
    return None if index is None and _start_driver() else require_gpu(index or 0)


def only_gpu(gpu: Gpu | None) -> dict[str, str]:
    """Return the environment in which a child process sees this GPU as its first."""
    if gpu is None or not gpu.index:
        return {}
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": listed.split(",")[gpu.index] if listed else str(gpu.index)}


def uuid_of(gpu: Gpu) -> str:
    """Return what names it in every process, whichever GPUs that one sees."""
    return check(driver.cuDeviceGetUuid(check(driver.cuDeviceGet(gpu.index)))).bytes.hex()


def require_gpu(index: int = 0) -> Gpu:
    if fault := _start_driver():
        raise UnavailableError(
            f"Running an engine needs an NVIDIA GPU, but {fault}. "
            "Use a machine with one, or run an ONNX file, as `trtsmith export` writes one."
        )
    count = check(driver.cuDeviceGetCount())
    if not 0 <= index < count:
        raise UnavailableError(f"There is no GPU {index}. Choose one from 0 to {count - 1}.")
    device = check(driver.cuDeviceGet(index))
    name = check(driver.cuDeviceGetName(256, device)).split(b"\0")[0].decode()
    attribute = driver.CUdevice_attribute
    major, minor, integrated = (
        check(driver.cuDeviceGetAttribute(part, device))
        for part in (
            attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            attribute.CU_DEVICE_ATTRIBUTE_INTEGRATED,
        )
    )
    return Gpu(index, name, f"sm{major}{minor}", integrated == 1)


class Context:
    """A GPU's primary context, which PyTorch and CuPy share. `with` makes it current."""

    def __init__(self, index: int) -> None:
        self._handle = check(driver.cuDevicePrimaryCtxRetain(check(driver.cuDeviceGet(index))))

    def __enter__(self) -> None:
        check(driver.cuCtxPushCurrent(self._handle))

    def __exit__(self, *_: object) -> None:
        check(driver.cuCtxPopCurrent())


# Kept for the life of the process, since results may outlive the engine that made them.
primary_context = functools.cache(Context)


def create_event(timed: bool = False) -> Any:
    flags = driver.CUevent_flags
    return check(
        driver.cuEventCreate(flags.CU_EVENT_DEFAULT if timed else flags.CU_EVENT_DISABLE_TIMING)
    )


def seconds_between(start: Any, stop: Any) -> float:
    try:
        return check(driver.cuEventElapsedTime(start, stop)) / 1e3
    except RuntimeError:  # cuda-bindings 13 knows only the form that came with driver 12.8.
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        handles, taken = (ctypes.c_void_p(int(event)) for event in (start, stop)), ctypes.c_float()
        check((driver.CUresult(library.cuEventElapsedTime(ctypes.byref(taken), *handles)),))
        return taken.value / 1e3
