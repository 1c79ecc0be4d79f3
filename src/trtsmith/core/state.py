"""State: the inputs that take, in each call, an output of the call before."""

import base64
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import numpy as np

from trtsmith.core.tensors import Carry, Shape, StateInput, TensorSpec, held, some_names, state_of
from trtsmith.errors import InputError

PREFIX = "state."  # Of the inputs that stand for what a model holds itself.


def held_input(name: str, output: str, start: np.ndarray) -> StateInput:
    """Describe a tensor that the model holds, and that has this value before the first call."""
    packed = base64.b64encode(zlib.compress(start.tobytes())).decode() if start.any() else ""
    return StateInput(name, start.dtype.name, start.shape, Carry(output, packed, start.dtype.name))


def start_of(specs: Iterable[TensorSpec]) -> dict[str, np.ndarray]:
    """Return the value before the first call, for each input that has one."""
    return {spec.name: _start(spec) for spec in held(specs)}


def _start(spec: StateInput) -> np.ndarray:
    try:
        array = np.zeros(cast(Shape, spec.shape), spec.carry.dtype)
        if spec.carry.start:
            packed = base64.b64decode(spec.carry.start)
            raw = zlib.decompressobj().decompress(packed, array.nbytes + 1)
            array[...] = np.frombuffer(raw, array.dtype).reshape(array.shape)
        return array.astype(spec.dtype, copy=False)
    except (TypeError, ValueError, zlib.error) as error:
        raise InputError(
            f"The start of the state {spec.name!r} cannot be read, and may be damaged: {error}. "
            "Build or export the model again."
        ) from error


def with_state(
    inputs: Iterable[TensorSpec], outputs: Iterable[TensorSpec], state: Mapping[str, Carry]
) -> tuple[TensorSpec, ...]:
    """Mark those inputs. One whose output is gone or of another type, as after a cut, is plain."""
    given = {(spec.name, spec.dtype) for spec in outputs}
    return tuple(
        StateInput(s.name, s.dtype, s.shape, state[s.name])
        if s.name in state and (state[s.name].output, s.dtype) in given
        else s
        for s in inputs
    )


def feeds_of(specs: Iterable[TensorSpec]) -> dict[str, str]:
    """Return by input the output that it takes."""
    return {name: carry.output for name, carry in state_of(specs).items()}


def refuse_state(specs: Sequence[TensorSpec], job: str, advice: str = "") -> None:
    """Refuse a job that takes each call for itself, or in any order."""
    if names := [spec.name for spec in held(specs)]:
        advice = advice or "Load it in Python, and call its `sequence()` with each input in turn."
        raise InputError(
            f"The model keeps state between calls ({some_names(names)}), which {job} cannot "
            f"follow. {advice}"
        )
