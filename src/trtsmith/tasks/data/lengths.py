"""Makes batches of samples of many lengths, in few shapes: each new shape costs a compilation."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.core.files import Readable
from trtsmith.core.shapes import LARGEST_SIZE, Profile, Range
from trtsmith.core.tensors import TensorSpec, defaults_of, quoted
from trtsmith.errors import InputError
from trtsmith.tasks.data.lines import Record

_SHORTEST_PADDED = 16
_BUDGET = 1 << 14  # The tokens in a batch of sorted texts, where the range has room.
_USUAL_BATCH = 8  # For a model that states no range.


class Item(NamedTuple):
    """One text or sound, or one window of a text."""

    file: Readable
    details: dict[str, Any]  # Which one of its file it is.
    inputs: Mapping[str, Any]  # Arrays or lists, with no batch axis and no padding.
    tokens: Any = None  # A text's `tokenizers.Encoding`.
    record: Record | None = None
    is_last: bool = True  # Of its text's windows.

    @property
    def texts(self) -> list[str]:
        return self.record.texts if self.record else []

    @property
    def length(self) -> int:
        return len(next(iter(self.inputs.values())))


class Group(NamedTuple):
    inputs: Arrays
    items: Sequence[Item]
    order: "Order | None" = None


class Order(NamedTuple):
    """Where the rows of a sorted batch belong."""

    among: Sequence[Item]  # The neighbours that were sorted together.
    places: Sequence[int]  # The last may repeat, to fill the batch up.
    is_last: bool


@dataclass(frozen=True)
class Lengths:
    """The sizes that a model takes along the first two axes of its inputs."""

    names: tuple[str, ...]
    batch: int
    axes: tuple[Range, ...]  # By profile,
    largest_batches: tuple[int, ...] = ()  # like these.

    @classmethod
    def of(
        cls, specs: Sequence[TensorSpec], profiles: Sequence[Profile], offered: Sequence[str]
    ) -> "Lengths":
        optional = defaults_of(specs)
        if lacking := [s.name for s in specs if s.name not in (*offered, *optional)]:
            raise InputError(
                f"The model's processor makes no {quoted(lacking)} of these files. Save all of "
                "its inputs in an .npz."
            )
        specs = [spec for name in offered for spec in specs if spec.name == name]
        own = [Range.fixed(n) if isinstance(n, int) else None for n in specs[0].shape]
        any_size = tuple(axis or Range(0, 1, LARGEST_SIZE) for axis in own)
        ranges = [profile[specs[0].name] for profile in profiles] or [any_size]
        batch = ranges[0][0].opt if ranges[0][0].min else _USUAL_BATCH
        return cls(
            tuple(s.name for s in specs),
            batch,
            tuple(axes[1] for axes in ranges),
            tuple(axes[0].max for axes in ranges),
        )

    @property
    def longest(self) -> int:
        return max(axis.max for axis in self.axes)

    def padded(self, length: int, limit: int | None) -> int:
        """Return the next power of two, or the range's optimum or end if that comes first."""
        power = max(_SHORTEST_PADDED, 1 << (length - 1).bit_length())
        sizes = [
            size
            for axis in self.axes
            for size in (axis.opt if axis.min else 0, min(max(power, axis.min), axis.max))
            if size >= length
        ]
        return max(length, min(min(sizes, default=length), limit or LARGEST_SIZE))

    def batches(
        self, items: Iterable[Item], filler: int | None, limit: int | None = None
    ) -> Iterator[Group]:
        """Yield batches of neighbours. The first input is padded with `filler`, and others with 0.

        With no filler nothing is padded, so a batch holds only samples of one length.
        """
        failures: list[InputError] = []

        def until_a_failure() -> Iterator[Item]:
            try:
                yield from items
            except InputError as error:  # The samples before a bad one are still run.
                failures.append(error)

        for _, alike in itertools.groupby(until_a_failure(), lambda e: filler is None and e.length):
            while group := list(itertools.islice(alike, self.batch)):
                size = max(each.length for each in group)
                size = size if filler is None else self.padded(size, limit)
                yield Group(self._stacked(group, size, filler), group)
        if failures:
            raise failures[0]

    def sorted_batches(self, items: Sequence[Item], filler: int, limit: int) -> Iterator[Group]:
        """Yield batches of like lengths, each with a power of two of rows or the range's most."""
        lengths = [each.length for each in items]
        ranked, start = sorted(range(len(items)), key=lengths.__getitem__, reverse=True), 0
        while start < len(ranked):
            size = self.padded(lengths[ranked[start]], limit)
            fitting = zip(self.largest_batches, self.axes, strict=True)
            most = max((n for n, axis in fitting if axis.min <= size <= axis.max), default=1)
            most = min(most, 1 << (max(_BUDGET // size, 1).bit_length() - 1))
            places, start = ranked[start : start + most], start + most
            places += places[-1:] * (min(1 << (len(places) - 1).bit_length(), most) - len(places))
            group, order = [items[n] for n in places], Order(items, places, start >= len(ranked))
            yield Group(self._stacked(group, size, filler), group, order)

    def _stacked(self, group: Sequence[Item], size: int, filler: int | None) -> Arrays:
        if filler is None and isinstance(group[0].inputs[self.names[0]], np.ndarray):
            return {name: np.stack([each.inputs[name] for each in group]) for name in self.names}
        stacked, is_real = {}, np.arange(size) < np.array([[each.length] for each in group])
        for name in self.names:
            rows = [each.inputs[name] for each in group]
            if isinstance(rows[0], np.ndarray):
                values = np.concatenate(rows)
            else:
                values = np.fromiter(itertools.chain.from_iterable(rows), np.int64)
            value = filler or 0 if name == self.names[0] else 0
            stacked[name] = np.full((len(group), size, *values.shape[1:]), value, values.dtype)
            stacked[name][is_real] = values
        return stacked
