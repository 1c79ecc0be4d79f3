"""Slides a window over the tokens of a long text. Those of a question stand whole in each.

`tokenizers` can do so too, but its version 0.23.2 loses the later windows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

_COLUMNS = (
    "ids", "type_ids", "tokens", "offsets", "word_ids", "sequence_ids", "special_tokens_mask",
)  # fmt: skip


@dataclass(frozen=True)
class Window:
    """It serves as a `tokenizers.Encoding`."""

    ids: Sequence[int]
    type_ids: Sequence[int]
    tokens: Sequence[str]
    offsets: Sequence[tuple[int, int]]
    word_ids: Sequence[int | None]
    sequence_ids: Sequence[int | None]
    special_tokens_mask: Sequence[int]
    word_to_chars: Callable[[int, int], tuple[int, int]]
    n_sequences: int

    def __len__(self) -> int:
        return len(self.ids)


def windows_over(whole: Any, longest: int, shared: int) -> list[Window]:
    """Neighbours have so many tokens `shared`. There are none if that leaves no room to advance."""
    columns, last = [getattr(whole, name) for name in _COLUMNS], whole.n_sequences - 1
    own = [place for place, side in enumerate(whole.sequence_ids) if side == last]
    if not own or (room := longest - (len(whole) - len(own))) <= shared:
        return []
    first, end = own[0], own[-1] + 1

    def window(start: int) -> Window:
        cut = (each[:first] + each[start : min(start + room, end)] + each[end:] for each in columns)
        columns_cut = dict(zip(_COLUMNS, cut, strict=True))
        return Window(**columns_cut, word_to_chars=whole.word_to_chars, n_sequences=last + 1)

    return list(map(window, range(first, end - shared, room - shared)))
