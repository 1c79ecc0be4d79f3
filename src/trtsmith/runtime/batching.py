"""Cutting a long batch into pieces that a model takes, and joining the results."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtsmith.core.shapes import Profile, admits, batched_inputs
from trtsmith.errors import InputError


class Piece(NamedTuple):
    inputs: dict[str, Any]
    last: bool = True
    size: int | None = None  # The batch size that runs, if the batch had to be cut or padded.
    rows: int = 0  # How many of those samples are the caller's.

    def own_rows(self, outputs: dict[str, Any]) -> dict[str, Any]:
        return outputs if self.size is None else sample_rows(outputs, self.size, self.rows)


def sample_rows(outputs: dict[str, Any], size: int, rows: int) -> dict[str, Any]:
    """Keep the results of the first `rows` samples in a batch of `size`, along axis 0."""
    kept = {}
    for name, array in outputs.items():
        if tuple(array.shape[:1]) == (size,):
            kept[name] = array[:rows]
        elif size == 1:
            kept[name] = array[None]
        else:
            raise InputError(
                f"Axis 0 of output {name!r} is not the batch, so the results of several calls "
                "cannot be joined. Run each batch on its own."
            )
    return kept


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


def join(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Concatenate along axis 0, with the library that the arrays belong to."""
    if len(parts) == 1:
        return parts[0]
    return {name: _concatenate([part[name] for part in parts]) for name in parts[0]}


def _concatenate(arrays: list[Any]) -> Any:
    if hasattr(arrays[0], "__array_namespace__"):
        return arrays[0].__array_namespace__().concat(arrays)
    torch = sys.modules.get("torch")
    return torch.cat(arrays) if torch and torch.is_tensor(arrays[0]) else np.concatenate(arrays)
