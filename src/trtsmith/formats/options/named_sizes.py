"""`--size`: the shapes within a range that a user will call a model with."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trtsmith.core.shapes import Profile, Shapes, bounds, choose_profile, split_assignments
from trtsmith.core.tensors import quoted
from trtsmith.errors import InputError

MOST_SIZES = 256
_FIRST_INPUT = ""  # Stands for the name, in a size that gives none.
_SPAN = re.compile(r"([0-9]{1,10})(?:\.\.([0-9]{1,10})(?:\+([1-9][0-9]{0,9}))?)?")

Choices = tuple[int, ...]  # The sizes that one axis is to take.
NamedSize = dict[str, tuple[Choices, ...]]  # By input, those of each axis.


def parse_sizes(value: Any) -> tuple[NamedSize, ...]:
    """Read one size or a list of them: each a text, a dict by input name, or a bare shape."""
    value = _plain(value)
    if isinstance(value, str | Mapping) or any(isinstance(each, int) for each in value):
        value = [value]
    return tuple(map(_parse_size, value))


def spell_size(size: NamedSize) -> str:
    spelled = {n: ",".join("/".join(map(str, axis)) for axis in axes) for n, axes in size.items()}
    return ";".join(f"{name}={axes}" if name else axes for name, axes in spelled.items())


def resolve_sizes(sizes: Sequence[NamedSize], profiles: Sequence[Profile]) -> list[Shapes]:
    """List each combination once, with a shape for every input. All must lie in the range."""
    found: dict[tuple, Shapes] = {}
    for size in sizes:
        for named in _combinations(_by_input(size, profiles[0])):
            shapes = _completed(named, profiles)
            try:
                choose_profile(profiles, shapes)
            except InputError as error:
                raise InputError(f"The size {named} cannot be used. {error}") from error
            found[tuple(shapes.values())] = shapes
            _require_few(len(found))
    return list(found.values())


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _parse_size(size: Any) -> NamedSize:
    if isinstance(size, str):
        pairs = [part.rpartition("=")[::2] for part in split_assignments(size.strip())]
        if not pairs or len(dict(pairs)) < len(pairs):
            raise InputError(f"{size!r} must name each input once. Repeat --size for another size.")
        size = dict(pairs)
    elif not isinstance(size, Mapping):
        size = {_FIRST_INPUT: size}
    return {name: _parse_axes(axes) for name, axes in size.items()}


def _parse_axes(axes: Any) -> tuple[Choices, ...]:
    if isinstance(axes, str | int):
        axes = str(axes).split(",") if axes != "" else []
    return tuple(_parse_choices(_plain(axis)) for axis in axes)


def _parse_choices(axis: Any) -> Choices:
    """Read `64`, `64/128` or `32..512+32`, or a collection of numbers."""
    parts = axis if isinstance(axis, tuple | list | range | set) else str(axis).split("/")
    _require_few(len(parts))
    sizes: set[int] = set()
    for part in parts or [""]:
        found = _SPAN.fullmatch(str(part).strip())
        span = found and range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1))
        if not span:
            raise InputError(
                f"{axis!r} is not an axis of a size. Write N, a choice such as 64/128, or steps "
                "such as 32..512+32."
            )
        _require_few(len(span))
        sizes.update(span)
    return tuple(sorted(sizes))


def _require_few(count: int) -> None:
    if count > MOST_SIZES:
        raise InputError(
            f"More than {MOST_SIZES} sizes are named, and each takes time and memory. Pad or "
            "resize the inputs to fewer sizes, and name those."
        )


def _by_input(size: NamedSize, profile: Profile) -> NamedSize:
    named = {name or next(iter(profile), name): axes for name, axes in size.items()}
    if unknown := [name for name in named if name not in profile]:
        raise InputError(f"A size names no input {quoted(unknown)}. Use {quoted(profile)}.")
    for name, axes in named.items():
        if len(axes) != len(profile[name]):
            raise InputError(
                f"Input {name!r} has {len(profile[name])} axes, but the size "
                f"{spell_size({name: axes})!r} has {len(axes)}. Give every axis, the batch too."
            )
    return named


def _combinations(size: NamedSize) -> Iterator[Shapes]:
    """Combine the choices. Where inputs have the same ones on the same axis, they go together."""
    free = list(dict.fromkeys(axis for axes in size.values() for axis in enumerate(axes)))
    _require_few(math.prod(len(choices) for _, choices in free))
    for picks in itertools.product(*(choices for _, choices in free)):
        picked = dict(zip(free, picks, strict=True))
        yield {name: tuple(picked[axis] for axis in enumerate(axes)) for name, axes in size.items()}


def _completed(named: Shapes, profiles: Sequence[Profile]) -> Shapes:
    """Add the other inputs. A dynamic axis follows a named one that has the same ranges."""
    limits = bounds(profiles)

    def follow(name: str, index: int) -> int:
        low, high = limits[name][index]
        if low == high:
            return low
        alike = [
            (place, size)
            for other, shape in named.items()
            for place, size in enumerate(shape)
            if all(profile[other][place] == profile[name][index] for profile in profiles)
        ]
        sizes = {size for place, size in alike if place == index} or {size for _, size in alike}
        if len(sizes) != 1:
            raise InputError(
                f"The size {named} leaves axis {index} of input {name!r} open. Name that input "
                "too, as in 'a=1,64;b=1,32'."
            )
        return sizes.pop()

    return {
        name: named.get(name) or tuple(follow(name, index) for index in range(len(axes)))
        for name, axes in profiles[0].items()
    }
