"""`--reference`: outputs that the user saved for `--data`, in place of running the source."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtsmith.core.arrays import Arrays, conform_all
from trtsmith.core.shapes import Profile, admits, batched_inputs, choose_profile
from trtsmith.core.tensors import TensorSpec
from trtsmith.errors import InputError
from trtsmith.runtime.batching import take
from trtsmith.tasks.data.dataset import Dataset
from trtsmith.tasks.data.files import Batch

_Specs = tuple[Sequence[TensorSpec], Sequence[TensorSpec]]
_UNPAIRED = "--data and --reference differ in their number of samples. Pair them up."


class SavedOutputs(NamedTuple):
    calls: list[tuple[Arrays, Arrays]]  # Inputs, and their outputs.
    samples: int


def read_saved(
    data: Dataset | None,
    reference: Dataset,
    specs: _Specs,
    profiles: Sequence[Profile],
    limit: int,
) -> SavedOutputs:
    """Pair files and batches up in order. `specs` are the inputs and the outputs."""
    if data is None:
        raise InputError(
            "--reference holds the outputs for certain inputs. Give those with --data."
        )
    calls, samples = [], 0
    for inputs, outputs in _pairs(data, reference, specs, profiles):
        arrays = conform_all(specs[0], inputs), {name: np.array(a) for name, a in outputs.items()}
        for rows, call in _calls(*arrays, specs, profiles):
            calls.append(call)
            if (samples := samples + rows) >= limit:
                return SavedOutputs(calls, samples)
    if not calls:
        raise InputError("The data holds no samples. Give at least one.")
    return SavedOutputs(calls, samples)


def _pairs(
    data: Dataset, reference: Dataset, specs: _Specs, profiles: Sequence[Profile]
) -> Iterator[tuple[Mapping[str, Any], Mapping[str, Any]]]:
    """Yield inputs with their outputs. Either side may hold in one batch what the other splits."""
    batches, answers = data.batches(specs[0], profiles), reference.batches(specs[1])
    if data.is_one_batch == reference.is_one_batch:
        for pair in itertools.zip_longest(batches, answers):
            if pair[0] is None or pair[1] is None:
                raise InputError(_UNPAIRED)
            yield pair
    elif reference.is_one_batch:
        axes = _batch_axes(outputs := next(answers), specs)
        counted = ((each, len(each[specs[0][0].name])) for each in batches)
        for inputs, rows in _in_turn(counted, _length(outputs, axes)):
            yield inputs, _rows(outputs, axes, rows)
    else:
        total = len((inputs := next(batches))[specs[0][0].name])
        counted = ((each, _length(each, _batch_axes(each, specs))) for each in answers)
        for outputs, rows in _in_turn(counted, total):
            yield {n: a[rows] if a.shape[:1] == (total,) else a for n, a in inputs.items()}, outputs


def _in_turn(counted: Iterable[tuple[Batch, int]], total: int) -> Iterator[tuple[Batch, slice]]:
    """Give each batch, which comes with its number of samples, its rows among `total`."""
    start = 0
    for batch, count in counted:
        if start + count > total:
            raise InputError(_UNPAIRED)
        yield batch, slice(start, start := start + count)
    if 0 < start < total:
        raise InputError(_UNPAIRED)


def _length(outputs: Mapping[str, Any], axes: dict[str, int]) -> int:
    return min(array.shape[axes[name]] if array.ndim else 0 for name, array in outputs.items())


def _batch_axes(outputs: Mapping[str, Any], specs: _Specs) -> dict[str, int]:
    """Find each one's axis that has an input's batch name, or else its first of no stated size."""
    leads, axes = {spec.shape[0] for spec in specs[0] if spec.shape}, dict.fromkeys(outputs, 0)
    for spec in (spec for spec in specs[1] if len(spec.shape) == outputs[spec.name].ndim):
        free = [a for a, size in enumerate(outputs[spec.name].shape) if spec.shape[a] != size]
        axes[spec.name] = min(free, key=lambda a: spec.shape[a] not in leads, default=0)
    return axes


def _rows(outputs: Mapping[str, Any], axes: dict[str, int], rows: slice) -> Arrays:
    return {
        n: take(np.asarray(a), axes[n], rows) if axes[n] else a[rows] for n, a in outputs.items()
    }


def _calls(
    inputs: Arrays, outputs: Arrays, specs: _Specs, profiles: Sequence[Profile]
) -> Iterator[tuple[int, tuple[Arrays, Arrays]]]:
    """Cut a batch that is beyond the range, if every output has a row for each sample."""
    shapes = {name: array.shape for name, array in inputs.items()}
    names = batched_inputs(profiles) or [name for name, shape in shapes.items() if shape]
    total = len(inputs[names[0]]) if names and shapes[names[0]] else 1
    if any(admits(profile, shapes) for profile in profiles):
        yield total if batched_inputs(profiles) else 1, (inputs, outputs)
        return
    step = profiles[0][names[0]][0].max if names else 0
    axes = _batch_axes(outputs, specs)
    if not 0 < step < total or any(a.shape[axes[n] :][:1] != (total,) for n, a in outputs.items()):
        choose_profile(profiles, shapes)
    for start in range(0, total, step):
        rows = slice(min(start, total - step), start + step)  # The last overlaps, and so is whole.
        part = inputs | {name: inputs[name][rows] for name in names}
        choose_profile(profiles, {name: array.shape for name, array in part.items()})
        yield min(step, total - start), (part, _rows(outputs, axes, rows))
