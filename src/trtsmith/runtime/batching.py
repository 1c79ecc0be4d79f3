"""Cutting a long batch into pieces that a model takes, and joining the results."""

import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from trtsmith.core.shapes import Profile, admits, batched_inputs
from trtsmith.core.tensors import Shape
from trtsmith.errors import InputError

if TYPE_CHECKING:
    from trtsmith.runtime.runner import Runner

SQUEEZED = -1  # Stands for the batch axis of an output of fixed shape that lacks it.


class Piece(NamedTuple):
    inputs: dict[str, Any]
    last: bool = True
    size: int | None = None  # The batch size that runs, if the batch had to be cut or padded.
    rows: int = 0  # How many of those samples are the caller's.


class Joiner:
    """Finds the batch axis of a model's outputs, and joins pieces along it."""

    def __init__(self, model: "Runner") -> None:
        self._model, self._probed = model, dict[str, Any]()
        self._batched = batched_inputs(model.profiles)

    def axis(self, name: str, calls: Sequence[tuple[int, Shape]], last: Piece) -> int | None:
        """Find an output's batch axis, given each call's batch size and the shape that it gave."""
        rank = len(calls[0][1])
        if any(len(shape) != rank for _, shape in calls):
            return None
        stated = next((spec.shape for spec in self._model.outputs if spec.name == name), ())
        stated = stated if len(stated) == rank else (None,) * rank
        axes = [a for a in range(rank) if all(shape[a] == size for size, shape in calls)]
        single = all(size == 1 for size, _ in calls)
        if self._batched:  # Then the batch axis is dynamic too, and may share the input's name.
            lead = next(s.shape[0] for s in self._model.inputs if s.name == self._batched[0])
            free = [a for a in axes if any(stated[a] != shape[a] for _, shape in calls)]
            axes = [a for a in free if stated[a] == lead] or free or (axes if single else [])
        if not axes:
            return SQUEEZED if single and all(shape == stated for _, shape in calls) else None
        return axes[0] if len(axes) == 1 or single else self._uniform_axis(name, axes, last)

    def _uniform_axis(self, name: str, axes: Sequence[int], piece: Piece) -> int:
        """Run a batch of equal samples, whose results are equal along the batch axis."""
        if not self._probed:
            equal, inputs = np.zeros(piece.size or 1, int), piece.inputs
            names = self._batched or [n for n in inputs if np.shape(inputs[n])[:1] == equal.shape]
            self._probed = self._model(inputs | {n: _indexable(inputs[n])[equal] for n in names})
        values = self._probed[name] * 1.0
        spread = {a: float(abs(values - take(values, a, slice(1))).mean()) for a in axes}
        return next((a for a in axes if spread[a] < spread[axes[0]] / 100), axes[0])

    def join(self, parts: Sequence[tuple[Piece, dict[str, Any]]]) -> dict[str, Any]:
        """Join the outputs of the pieces of one batch, without what padded them."""
        last, joined = parts[-1][0], dict(parts[0][1])
        for name in joined if last.size else ():
            calls = [(piece.size or 0, tuple(outputs[name].shape)) for piece, outputs in parts]
            if (axis := self.axis(name, calls, last)) is not None:
                kept = [take(outputs[name], axis, slice(piece.rows)) for piece, outputs in parts]
                joined[name] = _concatenate(kept, max(axis, 0)) if len(kept) > 1 else kept[0]
            elif len(parts) > 1 or last.rows != last.size:
                raise no_batch_axis(name)
        return joined


def take(array: Any, axis: int, rows: slice) -> Any:
    return array[None] if axis == SQUEEZED else array[(*[slice(None)] * axis, rows)]


def no_batch_axis(name: str) -> InputError:
    return InputError(
        f"No axis of output {name!r} is the batch, so it cannot be divided among the samples. "
        "Run each batch on its own, at a size that the model takes."
    )


def split(
    inputs: dict[str, Any], profiles: Sequence[Profile], independent: bool
) -> Iterator[Piece]:
    """Cut a batch to fit. One that fits, or never could, is passed on whole."""
    shapes = {name: tuple(np.shape(array)) for name, array in inputs.items()}
    ranked = [name for name, axes in profiles[0].items() if axes and shapes[name]]
    batched = batched_inputs(profiles) or [
        name for name in ranked if shapes[name][0] != profiles[0][name][0].max
    ]
    lengths = {shapes[name][:1] for name in batched}
    ranges = []
    if len(lengths) == 1 and lengths.isdisjoint({(), (0,)}):
        for profile in profiles:
            axis = profile[batched[0]][0]
            if admits(profile, shapes | {name: (axis.max, *shapes[name][1:]) for name in batched}):
                ranges.append(axis)
    if not ranges or any(admits(profile, shapes) for profile in profiles):
        yield Piece(inputs)
        return
    total, step = shapes[batched[0]][0], max(axis.max for axis in ranges)
    if step > 1 and not independent:
        raise InputError(
            f"A batch of {total} is outside the range of axis 0 of input {batched[0]!r} (at most "
            f"{step}), and its samples are not known to be independent, so it is not split. "
            "Pass batches that fit, or vouch for them with --independent (independent=True)."
        )
    for start in range(0, total, step):
        rows = min(step, total - start)
        size = min(max(rows, axis.min) for axis in ranges if axis.max >= rows)
        padded = np.minimum(np.arange(start, start + size), total - 1)
        chosen = slice(start, start + rows) if size == rows else padded
        piece = inputs | {name: _indexable(inputs[name])[chosen] for name in batched}
        yield Piece(piece, start + rows == total, size, rows)


def _indexable(array: Any) -> Any:
    return array if hasattr(array, "shape") else np.asarray(array)


def _concatenate(arrays: list[Any], axis: int) -> Any:
    """Concatenate with the library that the arrays belong to."""
    if hasattr(arrays[0], "__array_namespace__"):
        return arrays[0].__array_namespace__().concat(arrays, axis=axis)
    torch = sys.modules.get("torch")
    concatenate = torch.cat if torch and torch.is_tensor(arrays[0]) else np.concatenate
    return concatenate(arrays, axis)
