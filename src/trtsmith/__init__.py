"""A trained model in, a verified and fast TensorRT engine out.

The names in `__all__` are the public interface. Submodules are private and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from trtsmith.errors import (
    BuildError,
    ExecutionError,
    InputError,
    ToleranceError,
    TrtsmithError,
    UnavailableError,
)

if TYPE_CHECKING:
    from trtsmith.jobs.benchmarking import bench
    from trtsmith.jobs.convert import build, export
    from trtsmith.jobs.inspecting import inspect
    from trtsmith.jobs.packaging import package
    from trtsmith.jobs.reading import read_data
    from trtsmith.jobs.running import run
    from trtsmith.jobs.verifying import verify
    from trtsmith.machine.diagnosis import doctor
    from trtsmith.runtime.loading import load

__version__ = "0.1.0"

__all__ = [
    "BuildError",
    "ExecutionError",
    "InputError",
    "ToleranceError",
    "TrtsmithError",
    "UnavailableError",
    "bench",
    "build",
    "doctor",
    "export",
    "inspect",
    "load",
    "package",
    "read_data",
    "run",
    "verify",
]

# Imported on first use, so that `trtsmith --help` loads neither NumPy nor ONNX.
_HOMES = {
    "bench": "jobs.benchmarking",
    "build": "jobs.convert",
    "export": "jobs.convert",
    "doctor": "machine.diagnosis",
    "inspect": "jobs.inspecting",
    "load": "runtime.loading",
    "package": "jobs.packaging",
    "read_data": "jobs.reading",
    "run": "jobs.running",
    "verify": "jobs.verifying",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trtsmith' has no attribute {name!r}")
    return getattr(importlib.import_module(f"trtsmith.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
