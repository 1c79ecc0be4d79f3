"""Finds whether the samples of a batch affect each other, and where each output has them."""

from collections.abc import Sequence

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.core.shapes import Profile, batch_size
from trtsmith.errors import TrtsmithError
from trtsmith.runtime.runner import Runner
from trtsmith.verification.cases import BatchAxes, Call, rows_of
from trtsmith.verification.compare import compare

_ROUNDING = 1e-4
_LOUD = np.float32(1000)


def independent_axes(source: Runner, call: Call, names: Sequence[str]) -> BatchAxes | None:
    """Return each output's batch axis, if every sample's result follows from that sample alone.

    The batch is reordered, shrunk and refilled. `names` are the inputs that carry it.
    """
    rows = np.arange(size := len(call.inputs[names[0]]))
    if size < 2 or all((call.inputs[name] == call.inputs[name][:1]).all() for name in names):
        return None

    def picked(which: np.ndarray) -> Arrays:
        return call.inputs | {name: call.inputs[name][which] for name in names}

    def follows(name: str, axis: int, outputs: Arrays, which: np.ndarray) -> bool:
        return compare(
            name, outputs[name], rows_of(call.outputs[name], axis, which), _ROUNDING
        ).passed

    try:
        rolled, axes = source(picked(np.roll(rows, 1))), {}
        for name, array in call.outputs.items():
            sized = (axis for axis, length in enumerate(array.shape) if length == size)
            if (
                axis := next((a for a in sized if follows(name, a, rolled, np.roll(rows, 1))), -1)
            ) < 0:
                return None
            axes[name] = axis
        if source.profiles[0][names[0]][0].min < size:
            fewer = source(picked(rows[1:]))
            if not all(follows(name, axis, fewer, rows[1:]) for name, axis in axes.items()):
                return None
        for loudness in (_LOUD, -_LOUD):  # A branch may turn on the sign of a batch's sum.
            beside = _beside_loud_copies(source, picked(np.zeros_like(rows)), names, loudness)
            if any(np.ndim(beside[name]) <= axis for name, axis in axes.items()):
                return None
            first = {name: rows_of(beside[name], axis, slice(1)) for name, axis in axes.items()}
            if not all(follows(name, axis, first, rows[:1]) for name, axis in axes.items()):
                return None
            if all(call.inputs[name].dtype != np.float32 for name in names):
                break
    except TrtsmithError:
        return None
    return axes


def _beside_loud_copies(
    source: Runner, copies: Arrays, names: Sequence[str], loudness: np.float32
) -> Arrays:
    """Run a sample beside large ones, as a clamp can hide what the samples of a batch share."""
    floats = {name: copies[name] for name in names if copies[name].dtype == np.float32}
    loud = {name: np.concatenate([a[:1], (a[1:] + 1) * loudness]) for name, a in floats.items()}
    try:
        return source(copies | loud)
    except TrtsmithError:  # It takes no such values.
        return source(copies)


def axes_by_size(calls: Sequence[Call], profiles: Sequence[Profile]) -> BatchAxes:
    """Take for each output the first axis that is as long as the batch in every call."""
    sizes = [batch_size(profiles, {n: a.shape for n, a in c.inputs.items()}) for c in calls]

    def axis_of(name: str) -> int | None:
        shapes = [call.outputs[name].shape for call in calls]
        for axis in range(min(map(len, shapes))):
            if all(shape[axis] == size for shape, size in zip(shapes, sizes, strict=True)):
                return axis if axis == 0 or max(sizes) > 1 else None
        return None

    return {name: axis_of(name) for name in calls[0].outputs}
