"""Where a framework's model lives: in the caller's process if it is live, else in a child."""

import contextlib
import logging
import threading
import weakref
from typing import Any

from trtsmith.core import trees
from trtsmith.core.children import Child
from trtsmith.core.files import Snapshot
from trtsmith.core.progress import printing_to
from trtsmith.core.tensors import Shape, StateInput
from trtsmith.errors import InputError
from trtsmith.frontends.frameworks import host, opening
from trtsmith.frontends.frameworks.adapter import Conversion, Declared

log = logging.getLogger(__name__)

_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",  # It would take all of the GPU's memory.
    "KERAS_BACKEND": "tensorflow",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_OFFLINE": "true",
}
# An export changes a framework's global state, so threads take turns with their live models.
_IN_THIS_PROCESS = threading.RLock()
_TASK = "The framework"
_left: dict[int, Child] = {}  # By the identity of the model that each waits for.


def start(task: str, python: str | None) -> Child:
    advice = "Run again with --debug to see all that it printed."
    try:
        return Child(task, host.FrameworkError, advice, python, _ENVIRONMENT)
    except OSError as error:
        raise InputError(
            f"The interpreter '{python}' cannot be started: {error.strerror}. Give --python the "
            "path of one, such as .venv/bin/python."
        ) from error


def leave_for(origin: opening.Origin, child: Child) -> None:
    """Let this model be loaded in a process that has imported its library, or end with it."""
    _left[key := id(origin)] = child
    weakref.finalize(origin, _end_if_left, key)


def _left_for(origin: opening.Origin) -> Child | None:
    """Take the process that waits for this model, unless it has died."""
    if not (child := _left.pop(id(origin), None)):
        return None
    if not child.alive:
        child.close()
        return None
    child.task = _TASK
    return child


def _end_if_left(key: int) -> None:
    if child := _left.pop(key, None):
        child.close()


class Host:
    """Calls the methods of one `Adapter`. The framework's own errors are `host.FrameworkError`."""

    def __init__(
        self,
        model: Any,
        example: Any,
        python: str | None,
        functions: opening.Functions,
        files: Snapshot | None = None,
    ) -> None:
        """Take an `Origin` or a live object. Each load must find its `files` as they were."""
        self._python, self._files = python, files or Snapshot(())
        self._child: Child | None = None
        self._with_cache = False
        self._state_trial: Any = None  # What found the state, which a new child must find again.
        example = _portable(example)
        if not isinstance(model, opening.Origin):
            with _IN_THIS_PROCESS:
                self._adapter = host.attempt(opening.open_model, model, example, functions)
            return
        if live := [n for n, each in functions.items() if isinstance(each, opening.LiveFunction)]:
            raise InputError(
                "A model from a file is loaded in another process, which cannot reach the function "
                f"for {live[0]}. Name it as FILE.py:NAME, or give the live model."
            )
        self._opening = model, example, functions
        self._open()

    def _open(self) -> None:
        self._child = _left_for(self._opening[0]) or start(_TASK, self._python)
        try:
            self._child.call(host.load, *self._opening)
            if self._state_trial:
                self._child.call(host.call, "find_state", self._state_trial)
            self._child.call(host.call, "use_cache", self._with_cache)
            self._files.require_unchanged()
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *arguments: Any) -> Any:
        if self._child is None:
            quietly = printing_to(log) if method == "export" else contextlib.nullcontext()
            with _IN_THIS_PROCESS, quietly:
                return host.attempt(getattr(self._adapter, method), *arguments)
        if not self._child.alive:  # It was closed, or one exporter crashed and another may do.
            self.close()
            self._open()
        return self._child.call(host.call, method, *arguments)

    def use_cache(self, wanted: bool) -> None:
        self.call("use_cache", wanted)
        self._with_cache = wanted

    def find_state(self, inputs: dict[str, tuple[Shape, str]]) -> list[StateInput]:
        found = self.call("find_state", inputs)
        self._state_trial = inputs if found else None
        return found

    def convert(self, conversion: Conversion, path: str) -> None:
        # Converters may exit or abort, so even a live model's runs in a child.
        if conversion.write is None:
            return
        child = self._child or start("The converter", self._python)
        try:
            child.call(host.attempt, conversion.write, path)
        except host.FrameworkError as failure:
            said = child.last_words() if child.alive else ""
            raise host.FrameworkError(f"{failure} {said}".strip()) from failure
        finally:
            if child is not self._child:
                child.close()

    def close(self) -> None:
        if self._child:
            self._child.close()


def _portable(example: Any) -> Any:
    """Reduce each tensor to its type and shape, which any process can read."""
    if example is None:
        return None
    tree, tensors = trees.flatten(example, trees.dotted)
    return trees.refill(
        tree, example, {name: _describe(tensor) for name, tensor in tensors.items()}
    )


def _describe(tensor: Any) -> Declared:
    if type(tensor).__name__ in ("InputSpec", "TensorSpec"):
        return Declared.of_spec(tensor)
    return Declared("", Declared.dtype_name(tensor.dtype), usual=tuple(map(int, tensor.shape)))
