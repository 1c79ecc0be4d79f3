"""What the samples of a batch were before they were padded: texts, or sounds."""

from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from trtsmith.core.files import Readable


class Item(NamedTuple):
    """One text or sound, or one window of a text."""

    file: Readable
    details: dict[str, Any]  # Which one of its file it is.
    sound: Mapping[str, np.ndarray] | None = None  # Its inputs, with no batch axis.
    tokens: Any = None  # A `tokenizers.Encoding`.
    texts: tuple[str, ...] = ()
    columns: Mapping[str, Any] = MappingProxyType({})  # The texts, and all that stood beside them.

    @property
    def length(self) -> int:
        return len(next(iter(self.sound.values())) if self.sound else self.tokens)


class Contents:
    """Items, as one list for each field.

    Thousands of texts wait at a time. An object for each would cost more in garbage collections
    than all other work on them.
    """

    def __init__(self, *fields: list[Any]) -> None:
        self._fields = fields or tuple([] for _ in Item._fields)
        self.files, self.details, _, self.tokens, self.texts, self.columns = self._fields

    @classmethod
    def of(cls, items: Iterable[Item]) -> "Contents":
        return cls(*map(list, zip(*items, strict=True)))

    def __len__(self) -> int:
        return len(self.files)

    def __iter__(self) -> Iterator[Item]:
        return map(Item, *self._fields)

    def __getitem__(self, place: int) -> Item:
        return Item(*[field[place] for field in self._fields])

    def extend(self, other: "Contents", start: int = 0, end: int | None = None) -> None:
        for own, theirs in zip(self._fields, other._fields, strict=True):
            own += theirs[start:end]
