"""An engine run in a child process, for plans that nobody has run yet.

RTX compiles its kernels when a plan is first used. That takes seconds, cannot be interrupted, and
has been seen to end the process.
"""

import functools
from pathlib import Path
from typing import Any

from trtsmith.errors import ExecutionError
from trtsmith.isolation import Child
from trtsmith.runtime.engine import Engine
from trtsmith.runtime.runner import Runner
from trtsmith.tensors import Arrays

_SHARED = ("inputs", "outputs", "profiles", "precision", "device", "manifest")


class IsolatedEngine(Runner):
    is_engine = True

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._child = Child("TensorRT, running the engine,", ExecutionError)
        try:
            vars(self).update(self._child.call(_describe, self._path))
        except BaseException:
            self.close()
            raise

    def __call__(self, inputs: Any) -> Arrays:
        return self._child.call(_run, self._path, inputs)

    def _device_seconds(self, inputs: Arrays, runs: int) -> list[float]:
        return self._child.call(_time, self._path, inputs, runs)

    def close(self) -> None:
        self._child.close()


_open = functools.cache(Engine)


def _describe(path: Path) -> dict[str, Any]:
    return {name: getattr(_open(path), name) for name in _SHARED}


def _run(path: Path, inputs: Any) -> Arrays:
    _open(path)(inputs)
    return _open(path)(inputs)  # The second call replays a CUDA graph, as later ones will.


def _time(path: Path, inputs: Arrays, runs: int) -> list[float]:
    return _open(path)._device_seconds(inputs, runs)
