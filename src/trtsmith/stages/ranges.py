"""Finds the shapes on which several models can be compared."""

from collections.abc import Sequence

from trtsmith.core.shapes import Profile, Range, resolve_profiles
from trtsmith.core.tensors import TensorSpec
from trtsmith.data.dataset import Dataset
from trtsmith.errors import InputError
from trtsmith.runtime.runner import Runner
from trtsmith.spec.groups import Ranges


def shared_profiles(
    inputs: Sequence[TensorSpec], runners: Sequence[Runner], given: Ranges, data: Dataset | None
) -> tuple[Profile, ...]:
    """Take what the user gave; or else the first engine's ranges; or else the data's shape."""
    specs, fallback = _shared_inputs(inputs, runners), None
    if engine := next((runner for runner in runners if runner.is_engine), None):
        if not given.shapes and given.batch is None:
            return engine.profiles
        fallback = engine.profiles[0]
    elif data and (arrays := next(data.batches(specs), None)):
        fallback = {spec.name: _ranges_of(spec, arrays[spec.name].shape) for spec in specs}
    return resolve_profiles(specs, given.shapes, given.batch, fallback)


def _ranges_of(spec: TensorSpec, shape: tuple[int, ...]) -> tuple[Range, ...]:
    sizes = ((1,) * len(spec.shape) + shape)[len(shape) :]
    batch = Range(1, *[max(1, min(size, 8)) for size in sizes[:1] * 2]) if sizes else None
    return (batch, *map(Range.fixed, sizes[1:])) if batch else ()


def _shared_inputs(inputs: Sequence[TensorSpec], runners: Sequence[Runner]) -> list[TensorSpec]:
    """Return the inputs, with every axis fixed that any runner fixes."""
    specs = {spec.name: spec for spec in inputs}
    for runner in runners:
        if {(s.name, len(s.shape)) for s in runner.inputs} != {
            (s.name, len(s.shape)) for s in inputs
        }:
            theirs, ours = (
                [f"{s.name!r} {s.shape}" for s in each] for each in (runner.inputs, inputs)
            )
            raise InputError(
                f"The models take different inputs: {', '.join(ours)} against {', '.join(theirs)}. "
                "Compare models whose inputs have the same names and axes."
            )
        for other in runner.inputs:
            spec = specs[other.name]
            axes = zip(spec.shape, other.shape, strict=True)
            shape = tuple(
                b if isinstance(b, int) and not isinstance(a, int) else a for a, b in axes
            )
            specs[other.name] = TensorSpec(spec.name, spec.dtype, shape)
    return list(specs.values())
