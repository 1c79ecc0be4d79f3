"""The shapes at which a range is checked."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from trtsmith.core.shapes import Profile, Range, Shapes, admits, at_batch, batched_inputs, corner
from trtsmith.core.tensors import TensorSpec

_MOST_CANDIDATES, _MOST_TRIES = 512, 16


class Point(NamedTuple):
    label: str
    choices: list[Shapes]  # The first that the source can run is used.
    required: bool = True


def check_points(
    specs: Sequence[TensorSpec],
    profiles: Sequence[Profile],
    batches: Sequence[int] = (),
    repeat: bool = False,
    sizes: Sequence[Shapes] = (),
) -> list[Point]:
    """Each profile's optimum, minimum, maximum and a shape between, and all that are listed.

    With `repeat`, equal shapes are kept, as the inputs' values differ from point to point.
    """
    points = [
        Point(which, [corner(profile, which)])
        for profile in profiles
        for which in ("opt", "min", "max")
    ]
    points += [Point("listed", [at_batch(profiles, batch)]) for batch in batches]
    points += [Point("listed", [shapes]) for shapes in sizes]
    for profile in profiles:
        points += [Point("step", [shapes], required=False) for shapes in _with_empty_state(profile)]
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


def _with_empty_state(profile: Profile) -> list[Shapes]:
    """Return a decoder's first step and a later one, if some inputs can be empty and others not.

    The least shapes show an empty cache only with the fewest tokens.
    """
    state = {name for name, axes in profile.items() if any(a.min == 0 < a.max for a in axes[1:])}
    if not state or len(state) == len(profile):
        return []
    least, best = corner(profile, "min"), corner(profile, "opt")
    return [
        {n: s[:1] + least[n][1:] if (n in state) == first else s for n, s in best.items()}
        for first in (True, False)
    ]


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


def apart(profiles: Sequence[Profile], largest: Shapes) -> list[Shapes]:
    """Return the largest batch at the least size, and the largest size in the least batch.

    There are none if the size is fixed.
    """
    profile = next(each for each in profiles if admits(each, largest))
    least = corner(profile, "min")
    if all(least[name][1:] == shape[1:] for name, shape in largest.items()):
        return []
    return [
        {name: (shape[0], *least[name][1:]) for name, shape in largest.items()},
        {name: (max(least[name][0], 1), *shape[1:]) for name, shape in largest.items()},
    ]


class Orders:
    """Finds small shapes at which each two independent axes are in each order, and equal."""

    def __init__(self, specs: Sequence[TensorSpec], profile: Profile, with_batch: bool) -> None:
        self._profile, batched = profile, batched_inputs([profile])
        places: dict[Any, list[tuple[str, int]]] = {}  # Of each free size. A symbol ties axes.
        for spec in specs:
            for index, (symbol, axis) in enumerate(
                zip(spec.shape, profile[spec.name], strict=True)
            ):
                if axis.min != axis.max and (with_batch or index or spec.name not in batched):
                    places.setdefault((symbol or (spec.name, index), axis), []).append(
                        (spec.name, index)
                    )
        self._places, self._ranges = list(places.values()), [axis for _, axis in places]

    def lacking(self, checked: Callable[[], Sequence[Shapes]]) -> Iterator[Shapes]:
        """Yield shapes with an order that is not among the `checked` ones.

        A model may need some axes to be equal without saying so. So several are raised together,
        once single ones have been tried.
        """
        tries = 0
        for sizes in itertools.islice(self._candidates(), _MOST_CANDIDATES):
            shapes = {
                name: [max(a.min, min(2, a.max)) for a in axes]
                for name, axes in self._profile.items()
            }
            for places, size in zip(self._places, sizes, strict=True):
                for name, index in places:
                    shapes[name][index] = size
            known = set().union(*map(self._orders, checked()))
            if self._orders(found := {n: tuple(shape) for n, shape in shapes.items()}) - known:
                yield found
                if (tries := tries + 1) == _MOST_TRIES:
                    return

    def _candidates(self) -> Iterator[list[int]]:
        ranges = self._ranges
        step = max(1, math.gcd(*itertools.chain.from_iterable(ranges)))
        for count in range(len(ranges) if len(ranges) > 1 else 0):
            for low in sorted({axis.min if axis.min > 1 else 2 * step for axis in ranges}):
                high = low + step * max(1, low // (2 * step))
                for raised in itertools.combinations(range(len(ranges)), count):
                    sizes = (high if index in raised else low for index in range(len(ranges)))
                    yield [min(max(n, a.min), a.max) for n, a in zip(sizes, ranges, strict=True)]

    def _orders(self, shapes: Shapes) -> set[tuple[int, int, int]]:
        sizes = enumerate(shapes[name][index] for (name, index), *_ in self._places)
        return {(i, j, (a > b) - (a < b)) for (i, a), (j, b) in itertools.combinations(sizes, 2)}
