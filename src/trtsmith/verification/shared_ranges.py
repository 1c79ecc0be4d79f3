"""Finds the shapes on which several models can be compared."""

from collections.abc import Sequence
from dataclasses import replace

from trtsmith.core.shapes import Profile, Range, resolve_profiles
from trtsmith.core.tensors import TensorSpec, required
from trtsmith.errors import InputError
from trtsmith.formats.options.groups import Ranges
from trtsmith.runtime.runner import Runner
from trtsmith.tasks.data.dataset import Dataset


def shared_profiles(
    inputs: Sequence[TensorSpec], runners: Sequence[Runner], given: Ranges, data: Dataset | None
) -> tuple[Profile, ...]:
    """Take what the user gave; or else the first result's ranges; or else the data's shape."""
    specs, fallback = _shared_inputs(inputs, runners), None
    is_open = not given.shapes and given.batch is None
    if engine := next((runner for runner in runners if runner.is_engine), None):
        if is_open:
            return engine.profiles
        fallback = engine.profiles[0]
    elif exported := next((runner for runner in runners if runner._verified), None):
        if is_open:
            return tuple(resolve_profiles(specs, fallback=each)[0] for each in exported.profiles)
        fallback = exported.profiles[0]
    elif data and (arrays := next(data.batches(specs), None)):
        fallback = {s.name: _ranges_of(s, arrays[s.name].shape) for s in required(specs)}
    return resolve_profiles(specs, given.shapes, given.batch, fallback)


def _ranges_of(spec: TensorSpec, shape: tuple[int, ...]) -> tuple[Range, ...]:
    sizes = ((1,) * len(spec.shape) + shape)[len(shape) :]
    most = max(1, min(sizes[0], 8)) if sizes else 0
    return (Range(1, most, most), *map(Range.fixed, sizes[1:])) if sizes else ()


def _shared_inputs(inputs: Sequence[TensorSpec], runners: Sequence[Runner]) -> list[TensorSpec]:
    """Return the inputs, with every axis fixed that any runner fixes."""
    specs = {spec.name: spec for spec in inputs}
    for runner in runners:
        pair = inputs, runner.inputs
        if len({frozenset((s.name, len(s.shape)) for s in each) for each in pair}) > 1:
            ours, theirs = (", ".join(f"{s.name!r} {s.shape}" for s in each) for each in pair)
            raise InputError(
                f"The models take different inputs: {ours} against {theirs}. "
                "Compare models whose inputs have the same names and axes."
            )
        for other in runner.inputs:
            spec = specs[other.name]
            axes = zip(spec.shape, other.shape, strict=True)
            shape = (b if isinstance(b, int) and not isinstance(a, int) else a for a, b in axes)
            specs[other.name] = replace(spec, shape=tuple(shape))
    return list(specs.values())
