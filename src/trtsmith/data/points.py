"""The shapes at which a range is checked."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trtsmith.core.shapes import Profile, Range, Shapes, at_batch, batched_inputs, corner
from trtsmith.core.tensors import TensorSpec


class Point(NamedTuple):
    label: str
    choices: list[Shapes]  # The first that the source can run is used.
    required: bool = True


def check_points(
    specs: Sequence[TensorSpec],
    profiles: Sequence[Profile],
    batches: Sequence[int] = (),
    repeat: bool = False,
) -> list[Point]:
    """Each profile's optimum, minimum, maximum and a shape between, and the listed batches.

    With `repeat`, equal shapes are kept, as the inputs' values differ from point to point.
    """
    points = [
        Point(which, [corner(profile, which)])
        for profile in profiles
        for which in ("opt", "min", "max")
    ]
    points += [Point("listed", [at_batch(profiles, batch)]) for batch in batches]
    for profile in profiles:
        points.append(Point("between", list(_between(specs, profile)), required=False))
    unique, seen = [], []
    for point in points:
        choices: list[Shapes] = []
        for shapes in point.choices:
            if shapes not in seen or (repeat and not choices):
                seen.append(shapes)
                choices.append(shapes)
        if choices:
            unique.append(point._replace(choices=choices))
    return unique


def _between(specs: Sequence[TensorSpec], profile: Profile) -> Iterator[Shapes]:
    """From the most telling (odd and unequal sizes) to the most likely to suit any network."""
    batched = batched_inputs([profile])
    for aligned, unequal in ((False, True), (True, True), (True, False)):
        chosen: dict[tuple, int] = {}
        shapes = {}
        for spec in specs:
            shape, turn = [], 0
            for index, (symbol, axis) in enumerate(
                zip(spec.shape, profile[spec.name], strict=True)
            ):
                is_batch = index == 0 and spec.name in batched
                step = math.gcd(*axis) if aligned and not is_batch else 1
                size = _inside(axis, step, upper=unequal and turn % 2 == 1)
                turn += axis.min != axis.max and not is_batch
                shape.append(chosen.setdefault((symbol, axis), size) if symbol else size)
            shapes[spec.name] = tuple(shape)
        yield shapes
    yield {
        name: tuple(
            _inside(axis, 1, upper=False) if index == 0 and name in batched else axis.opt
            for index, axis in enumerate(axes)
        )
        for name, axes in profile.items()
    }


def _inside(axis: Range, step: int, upper: bool) -> int:
    """A size that is not a corner, in the lower or upper part of the range if there is room."""
    step = max(step, 1)
    parts = [(axis.min, axis.opt), (axis.opt, axis.max)][:: -1 if upper else 1]
    for low, high in parts:
        sizes = range(low + step, high, step)
        if step == 1:
            sizes = range((low + 1) | 1, high, 2) or sizes
        if sizes:
            return sizes[len(sizes) // 2 if upper or low == axis.min else 0]
    return axis.opt
