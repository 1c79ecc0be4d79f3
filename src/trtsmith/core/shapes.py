"""Shape ranges and profiles, and the ways in which users spell them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trtsmith.core import commands
from trtsmith.core.tensors import OptionalInput, Shape, TensorSpec, held, quoted
from trtsmith.errors import InputError

LARGEST_SIZE = 2**31 - 1
_ASSIGNMENT = re.compile(r"[^;].*?=[^=;]*(?=;|$)|[^;].*")  # A name may hold ; and = too.


class Range(NamedTuple):
    """The sizes that one axis may take, and the size to optimise for."""

    min: int
    opt: int
    max: int

    @classmethod
    def fixed(cls, size: int) -> "Range":
        return cls(size, size, size)

    def __str__(self) -> str:
        return str(self.min) if self.min == self.max else f"{self.min}:{self.opt}:{self.max}"


Profile = dict[str, tuple[Range, ...]]
Shapes = dict[str, Shape]
ValueRanges = dict[str, tuple[Range, ...]]  # For inputs that hold shapes: a range an element.


def parse_range(value: Any) -> Range:
    parts = value if isinstance(value, tuple | list) else str(value).split(":")
    texts = [str(part).strip() for part in parts]
    if len(texts) not in (1, 3) or not all(re.fullmatch("[0-9]{1,10}", text) for text in texts):
        raise InputError(f"{value!r} is not an axis size. Write N or MIN:OPT:MAX, such as 1:8:32.")
    sizes = [int(text) for text in texts]
    axis = Range(*sizes) if len(sizes) == 3 else Range.fixed(sizes[0])
    if not axis.min <= axis.opt <= axis.max <= LARGEST_SIZE:
        raise InputError(f"The range {value!r} needs MIN <= OPT <= MAX <= {LARGEST_SIZE}.")
    return axis


def parse_axes(value: Any) -> tuple[Range, ...]:
    """Read `"1:8:32,3,224,224"`, or a sequence with one item an axis."""
    if not isinstance(value, tuple | list | range):
        value = str(value).split(",") if value != "" else []
    return tuple(parse_range(axis) for axis in value)


def parse_batches(value: str | Sequence[int]) -> tuple[int, ...]:
    axes = parse_axes(value)
    if any(axis.min != axis.max or axis.min < 1 for axis in axes):
        raise InputError(f"--batches takes plain sizes from 1 up, such as 1,2,4; not {value!r}.")
    return tuple(sorted({axis.min for axis in axes}))


def spell(axes: Sequence[Any]) -> str:
    return ",".join(str(axis) for axis in axes)


def split_assignments(text: str) -> list[str]:
    """Split `A=AXES;B=AXES` into its parts."""
    return [part.strip() for part in _ASSIGNMENT.findall(text)]


def parse_assignments(texts: Sequence[str]) -> dict[str, str]:
    profile: dict[str, str] = {}
    for text in texts:
        name, _, axes = text.rpartition("=")
        if not name:
            raise InputError(f"{text!r} is not NAME=AXES. For example: images=1:8:32,3,640,640.")
        if name in profile:
            raise InputError(f"Input {name!r} has two shapes. For a second one, use --profile.")
        profile[name] = axes
    return profile


def parse_trtexec(low: str | None, best: str | None, high: str | None) -> dict[str, Any]:
    """Read --minShapes, --optShapes and --maxShapes. The optimum alone gives a fixed shape."""
    if not low and not high:
        low = high = best
    corners = [_parse_trtexec_shapes(text or "") for text in (low, best, high)]
    if len({frozenset((name, len(axes)) for name, axes in c.items()) for c in corners}) > 1:
        raise InputError(
            "--minShapes, --optShapes and --maxShapes must all be given, "
            "for the same inputs and with the same number of axes."
        )
    return {name: list(zip(*(c[name] for c in corners), strict=True)) for name in corners[0]}


def _parse_trtexec_shapes(text: str) -> dict[str, list[str]]:
    shapes = {}
    for item in filter(None, text.split(",")):
        name, _, axes = item.rpartition(":")
        if not name:
            raise InputError(f"{item!r} is not a trtexec shape. For example: images:1x3x640x640.")
        shapes[name.strip().strip("'\"")] = [] if axes == "scalar" else axes.split("x")
    return shapes


def parse_profiles(shapes: Any) -> tuple[Profile, ...] | None:
    """Read a dict of axes by input name, or a list of such dicts."""
    described = [shapes] if isinstance(shapes, Mapping) else shapes
    if not all(isinstance(profile, Mapping) for profile in described):
        raise InputError("shapes takes a dict such as {'x': '1:8:32,3'}, or a list of such dicts.")
    return tuple({n: parse_axes(a) for n, a in p.items()} for p in described) if shapes else None


def with_batch(profile: Profile, batch: Range) -> Profile:
    """Give axis 0 of each input this range."""
    return {name: (batch, *axes[1:]) if axes else axes for name, axes in profile.items()}


def fit_inputs(profiles: Sequence[Profile], inputs: Sequence[TensorSpec]) -> bool:
    """Tell whether stored profiles have the names and the axes of these inputs."""
    ranks, parsed = {spec.name: len(spec.shape) for spec in inputs}, parse_profiles(profiles) or ()
    return bool(parsed) and all({n: len(a) for n, a in each.items()} == ranks for each in parsed)


def resolve_profiles(
    inputs: Sequence[TensorSpec],
    shapes: Sequence[Profile] | None = None,
    batch: Range | None = None,
    fallback: Profile | None = None,
) -> tuple[Profile, ...]:
    """Give every axis of every input a range, in each profile described."""
    return tuple(_resolve(inputs, given, batch, fallback or {}) for given in shapes or [{}])


def _resolve(
    inputs: Sequence[TensorSpec], stated: Profile, batch: Range | None, fallback: Profile
) -> Profile:
    names = [spec.name for spec in inputs]
    if unknown := [name for name in stated if name not in names]:
        raise InputError(f"The model has no input {quoted(unknown)}. Use {quoted(names)}.")
    symbols: dict[Any, set[Range]] = {}
    for spec in inputs:
        if spec.name in stated:
            _check_stated(spec, stated[spec.name], batch)
            for size, axis in zip(spec.shape, stated[spec.name], strict=True):
                symbols.setdefault(size, set()).add(axis)

    def infer(spec: TensorSpec, index: int) -> Range:
        size = spec.shape[index]
        if batch and index == 0 and not held([spec]):
            _check_fixed(spec, 0, batch)
            return batch
        if isinstance(size, int):
            return Range.fixed(size)
        if size is not None and len(symbols.get(size, ())) == 1:
            return next(iter(symbols[size]))
        if spec.name in fallback:
            return fallback[spec.name][index]
        if isinstance(spec, OptionalInput) and index and (room := spec.default.room):
            return Range(0, (room + 1) // 2, room)
        if isinstance(spec, OptionalInput) and spec.default.like in names[: names.index(spec.name)]:
            like = inputs[names.index(spec.default.like)]
            return stated[like.name][index] if like.name in stated else infer(like, index)
        example = spell([n if isinstance(n, int) else "MIN:OPT:MAX" for n in spec.shape])
        is_only_batch = index == 0 and all(isinstance(n, int) for n in spec.shape[1:])
        raise InputError(
            f"Axis {index} of input {spec.name!r} is dynamic and has no range. "
            f"Add --shape {commands.quote(f'{spec.name}={example}')}"
            + (", or --batch 1:8:32." if is_only_batch else ".")
        )

    return {
        spec.name: stated.get(spec.name) or tuple(infer(spec, i) for i in range(len(spec.shape)))
        for spec in inputs
    }


def _check_stated(spec: TensorSpec, axes: tuple[Range, ...], batch: Range | None) -> None:
    if len(axes) != len(spec.shape):
        raise InputError(
            f"Input {spec.name!r} has {len(spec.shape)} axes, but the shape {spell(axes)} has "
            f"{len(axes)}. Give one size or range for each axis."
        )
    if batch and axes and axes[0] != batch and not held([spec]):
        raise InputError(
            f"--batch {batch} contradicts the range {axes[0]} given for axis 0 of input "
            f"{spec.name!r}. Give only one of them."
        )
    for index, axis in enumerate(axes):
        _check_fixed(spec, index, axis)


def _check_fixed(spec: TensorSpec, index: int, axis: Range) -> None:
    size = spec.shape[index]
    if isinstance(size, int) and axis != Range.fixed(size):
        raise InputError(
            f"Axis {index} of input {spec.name!r} is fixed at {size} in the model, so it cannot be "
            f"{axis}. Give {size} there, or export the model with that axis dynamic."
            + (" `trtsmith export --batch` can do that." if index == 0 else "")
        )


def any_size(inputs: Sequence[TensorSpec]) -> Profile:
    """Make the profile of a model that has no ranges of its own."""
    anything = Range(0, 1, LARGEST_SIZE)
    return {
        spec.name: tuple(Range.fixed(n) if isinstance(n, int) else anything for n in spec.shape)
        for spec in inputs
    }


def corner(profile: Profile, which: str) -> Shapes:
    """Return the shapes at the profile's `min`, `opt` or `max`."""
    return {name: tuple(getattr(axis, which) for axis in axes) for name, axes in profile.items()}


def exact_profile(shapes: Shapes) -> Profile:
    return {name: tuple(map(Range.fixed, shape)) for name, shape in shapes.items()}


def bounds(profiles: Sequence[Profile]) -> dict[str, list[tuple[int, int]]]:
    """Return the least and the largest size of each axis, over the profiles that give it."""
    return {
        name: [
            (min(axis.min for axis in ranges), max(axis.max for axis in ranges))
            for ranges in zip(*(each[name] for each in profiles if name in each), strict=False)
        ]
        for profile in profiles
        for name in profile
    }


def fixed_axes(profiles: Sequence[Profile]) -> dict[str, tuple[int | None, ...]]:
    """Return the size of each axis, or None where it varies."""
    return {
        name: tuple(low if low == high else None for low, high in axes)
        for name, axes in bounds(profiles).items()
    }


def batched_inputs(profiles: Sequence[Profile]) -> list[str]:
    """Name the first input whose axis 0 varies, and all that match it."""
    leads = {name: [p[name][0] for p in profiles] for name, axes in profiles[0].items() if axes}
    varying = (r for r in leads.values() if min(a.min for a in r) != max(a.max for a in r))
    lead = next(varying, None)
    return [name for name, ranges in leads.items() if ranges == lead]


def batch_size(profiles: Sequence[Profile], shapes: Shapes) -> int:
    names = batched_inputs(profiles) or [name for name, shape in shapes.items() if shape]
    return shapes[names[0]][0] if names else 1


def at_batch(profiles: Sequence[Profile], batch: int) -> Shapes:
    """Return the optimal shapes of the first profile that admits this batch size."""
    batched = batched_inputs(profiles)
    for profile in profiles:
        shapes = corner(profile, "opt")
        shapes.update({name: (batch, *shapes[name][1:]) for name in batched})
        if batch_size(profiles, shapes) == batch and admits(profile, shapes):
            return shapes
    raise InputError(f"A batch of {batch} is outside the range. Drop it, or widen --batch.")


def admits(profile: Profile, shapes: Shapes) -> bool:
    return _of_other_rank(profile, shapes) is None and _misfit(profile, shapes) is None


def choose_profile(profiles: Sequence[Profile], shapes: Shapes) -> int:
    """Find the profile that admits the shapes and was optimised nearest to them."""

    def distance(index: int) -> tuple[float, int]:
        profile = profiles[index]
        pairs = [pair for n in profile for pair in zip(profile[n], shapes[n], strict=True)]
        return (
            sum(abs(size - axis.opt) / max(size, axis.opt, 1) for axis, size in pairs),
            sum(axis.max - axis.min for axis, _ in pairs),
        )

    fitting = [index for index, profile in enumerate(profiles) if admits(profile, shapes)]
    if fitting:
        return min(fitting, key=distance)
    if (name := _of_other_rank(profiles[0], shapes)) is not None:
        raise InputError(
            f"Input {name!r} has shape {shapes[name]}, but needs {len(profiles[0][name])} axes. "
            "Reshape it: a single sample needs the batch's axis too."
        )
    ranged = [p for p in profiles if corner(p, "min") != corner(p, "max")] or profiles
    faults = dict.fromkeys(_misfit(profile, shapes) for profile in ranged)
    raise InputError(
        f"The shape is out of range: {'; '.join(map(str, faults))}. "
        "Resize the input, or build again with a range that includes it."
    )


def _of_other_rank(profile: Profile, shapes: Shapes) -> str | None:
    return next((name for name, axes in profile.items() if len(shapes[name]) != len(axes)), None)


def _misfit(profile: Profile, shapes: Shapes) -> str | None:
    for name, axes in profile.items():
        for index, (axis, size) in enumerate(zip(axes, shapes[name], strict=True)):
            if not axis.min <= size <= axis.max:
                allowed = axis.min if axis.min == axis.max else f"{axis.min} to {axis.max}"
                return f"axis {index} of input {name!r} is {size}, but must be {allowed}"
    return None
