"""Calls of a model that each take the state which the one before left."""

import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trtsmith.core.arrays import conform
from trtsmith.core.state import start_of
from trtsmith.core.tensors import TensorSpec, by_name, quoted, required, state_of
from trtsmith.errors import InputError

if TYPE_CHECKING:
    from trtsmith.runtime.runner import Runner


class CallSequence:
    """Calls a model, and keeps its state from each call to the next: for an engine, on the GPU."""

    def __init__(self, model: "Runner", state: Sequence[TensorSpec], any_thread: bool) -> None:
        self._carried = state_of(state)
        if not self._carried:
            raise InputError(
                "The model keeps no state between calls, or its manifest is missing. Call the "
                "model itself."
            )
        if not isinstance(any_thread, bool):
            raise InputError(f"any_thread is {any_thread!r}. Pass True or False.")
        self._model, self._any_thread, self._lock = model, any_thread, threading.Lock()
        self._own = [spec for spec in required(model.inputs) if spec.name not in self._carried]
        self._hidden = {each.output for each in self._carried.values() if not each.returned}
        self._start = start_of(state)
        self._state: dict[str, Any] = dict(self._start)
        self._thread: threading.Thread | None = None

    def __call__(self, inputs: Any) -> dict[str, Any]:
        """Run once, and return the outputs but for the state. A failed call leaves that as it was.

        State that is among the inputs replaces what was kept.
        """
        given = inputs if isinstance(inputs, Mapping) else by_name(inputs, self._own)
        with self._lock:
            self._claim()
            named = {**self._state, **given}
            if absent := [name for name in self._carried if name not in named]:
                raise InputError(
                    f"The model writes into {quoted(absent)}, which has no value yet. Pass it in "
                    "the first call of a sequence."
                )
            outputs = self._model._call_keeping(by_name(named, self._model.inputs), self._hidden)
            self._state = {name: outputs[each.output] for name, each in self._carried.items()}
        return {name: array for name, array in outputs.items() if name not in self._hidden}

    @property
    def state(self) -> dict[str, np.ndarray]:
        """A copy of the state on the host, by input name. A call that is given it goes on there."""
        with self._lock:
            specs = (spec for spec in self._model.inputs if spec.name in self._state)
            return {spec.name: _copy(spec, self._state[spec.name]) for spec in specs}

    def reset(self) -> None:
        """Go back to the model's start. Any thread may then make the next call."""
        with self._lock:
            self._state, self._thread = dict(self._start), None

    def _claim(self) -> None:
        thread = threading.current_thread()
        if self._thread not in (None, thread) and not self._any_thread:
            raise InputError(
                "This sequence holds the state of another thread's calls. Make a `sequence()` for "
                "each stream of inputs, with any_thread=True if threads take turns on one."
            )
        self._thread = thread


def _copy(spec: TensorSpec, value: Any) -> np.ndarray:
    """State that the model also returns may be another library's array on the GPU."""
    if not isinstance(value, np.ndarray) and hasattr(value, "tolist"):
        return np.array(value.tolist(), spec.dtype).reshape(tuple(value.shape))
    return np.array(conform(spec, value))
