"""Makes batches of samples of many lengths, in few shapes: each new shape costs a compilation."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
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
_USUAL_BATCH = 8  # For a model that states no range.


class Item(NamedTuple):
    """One text or sound, or one window of a text."""

    file: Readable
    details: dict[str, Any]  # Which one of its file it is.
    inputs: Arrays  # With no batch axis, and no padding.
    tokens: Any = None  # A text's `tokenizers.Encoding`.
    record: Record | None = None
    is_last: bool = True  # Of its text's windows.

    @property
    def texts(self) -> list[str]:
        return self.record.texts if self.record else []

    @property
    def length(self) -> int:
        return len(next(iter(self.inputs.values())))


@dataclass(frozen=True)
class Lengths:
    """The sizes that a model takes along the first two axes of its inputs."""

    names: tuple[str, ...]
    batch: int
    axes: tuple[Range, ...]  # By profile.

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
        return cls(tuple(s.name for s in specs), batch, tuple(axes[1] for axes in ranges))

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
    ) -> Iterator[tuple[Arrays, list[Item]]]:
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
                yield {name: self._stacked(group, name, size, filler) for name in self.names}, group
        if failures:
            raise failures[0]

    def _stacked(self, group: list[Item], name: str, size: int, filler: int | None) -> np.ndarray:
        rows = [each.inputs[name] for each in group]
        if filler is None:
            return np.stack(rows)
        value = filler if name == self.names[0] else 0
        return np.stack([np.pad(row, (0, size - len(row)), constant_values=value) for row in rows])
