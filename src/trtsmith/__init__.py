"""A trained model in, a verified and fast TensorRT engine out.

The names in `__all__` are the public interface. Submodules are private and may change.
"""

import importlib
import os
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
    from trtsmith.api.accelerate import accelerate
    from trtsmith.api.bench import bench
    from trtsmith.api.build import build
    from trtsmith.api.doctor import doctor
    from trtsmith.api.export import export
    from trtsmith.api.inspect import inspect
    from trtsmith.api.load import load
    from trtsmith.api.make import make
    from trtsmith.api.package import package
    from trtsmith.api.read_data import read_data
    from trtsmith.api.run import run
    from trtsmith.api.serve import serve
    from trtsmith.api.stream import stream
    from trtsmith.api.verify import verify

__version__ = "0.2.0"

# ONNX Runtime reports each model that it opens to its maker, unless it finds this as it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "BuildError",
    "ExecutionError",
    "InputError",
    "ToleranceError",
    "TrtsmithError",
    "UnavailableError",
    "accelerate",
    "bench",
    "build",
    "doctor",
    "export",
    "inspect",
    "load",
    "make",
    "package",
    "read_data",
    "run",
    "serve",
    "stream",
    "verify",
]


def __getattr__(name: str) -> Any:
    """Import a function on first use, so that `trtsmith --help` loads neither NumPy nor ONNX."""
    if name not in __all__:
        raise AttributeError(f"module 'trtsmith' has no attribute {name!r}")
    return getattr(importlib.import_module(f"trtsmith.api.{name}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
