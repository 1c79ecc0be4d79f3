"""Makes batches of samples of many lengths, in few shapes: each new shape costs a compilation."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.core.shapes import LARGEST_SIZE, Profile, Range
from trtsmith.core.tensors import TensorSpec, defaults_of, quoted
from trtsmith.errors import InputError
from trtsmith.tasks.data.contents import Contents, Item
from trtsmith.tasks.data.token_inputs import token_inputs

SHORTEST_PADDED = 16
_BUDGET = 1 << 14  # The tokens in a batch of sorted texts, where the range has room.
_MANY = 4  # So many batches' worth of texts make up for one that is partly filler.
_USUAL_BATCH = 8  # For a model that states no range.


class Order(NamedTuple):
    """Which of the texts that were sorted together are in a batch."""

    places: np.ndarray  # One for each row, but for those that only fill the batch up.
    is_last: bool


class Group(NamedTuple):
    inputs: Arrays
    contents: Contents  # One for each row. With an `order`, all that were sorted together.
    order: Order | None = None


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
        power = max(SHORTEST_PADDED, 1 << (length - 1).bit_length())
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
                yield Group(self._stacked(group, size, filler), Contents.of(group))
        if failures:
            raise failures[0]

    def sorted_batches(
        self, stretches: Iterable[Contents], filler: int, limit: int
    ) -> Iterator[Group]:
        """Yield the texts of each stretch in batches of like lengths, the longest first."""
        seen = 0
        for contents in stretches:
            tokens, start, seen = contents.tokens, 0, seen + len(contents)
            lengths = np.fromiter(map(len, tokens), np.int64, len(tokens))
            ranked = np.argsort(-lengths, kind="stable")
            while start < len(ranked):
                size = self.padded(int(lengths[ranked[start]]), limit)
                rows = self.rows(size, seen, len(ranked) - start)
                places, start = ranked[start : start + rows], start + rows
                own = [tokens[place] for place in places.tolist()]
                inputs = token_inputs(own + own[-1:] * (rows - len(own)), self.names, size, filler)
                yield Group(inputs, contents, Order(places, start >= len(ranked)))

    def rows(self, size: int, seen: int, left: int) -> int:
        """Choose the rows of a sorted batch, in a job of so many texts so far.

        A short job takes the range with the smallest batches. All are full, so that each size has
        one shape, but that a job of less than one batch gets a power of two.
        """
        budget = 1 << (max(_BUDGET // size, 1).bit_length() - 1)
        fitting = zip(self.largest_batches, self.axes, strict=True)
        full = [min(most, budget) for most, axis in fitting if axis.min <= size <= axis.max]
        if seen < (least := min(full, default=1)):
            return min(least, 1 << (left - 1).bit_length())
        return max((rows for rows in full if _MANY * rows <= seen), default=least)

    def shapes(self, limit: int, is_sorted: bool) -> list[tuple[int, int]]:
        """List the rows and the size of each full batch of padded texts, the likeliest first."""
        sizes = sorted({self.padded(length, limit) for length in range(1, limit + 1)})
        if not is_sorted:
            return [(self.batch, size) for size in sizes]
        jobs = LARGEST_SIZE, min(self.largest_batches)  # A long one, and a short one.
        return list(dict.fromkeys((self.rows(size, n, n), size) for n in jobs for size in sizes))

    def _stacked(self, group: Sequence[Item], size: int, filler: int | None) -> Arrays:
        if not (sounds := [each.sound for each in group if each.sound]):
            return token_inputs([each.tokens for each in group], self.names, size, filler or 0)
        if filler is None:
            return {name: np.stack([each[name] for each in sounds]) for name in self.names}
        stacked, is_real = {}, np.arange(size) < np.array([[each.length] for each in group])
        for name in self.names:
            values = np.concatenate([each[name] for each in sounds])
            value = filler if name == self.names[0] else 0
            stacked[name] = np.full((len(group), size, *values.shape[1:]), value, values.dtype)
            stacked[name][is_real] = values
        return stacked
