"""Finds the texts, recordings or pictures in the user's data, as they are needed."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trtsmith.core.files import InMemory, Readable
from trtsmith.errors import InputError
from trtsmith.tasks.contract import Answer
from trtsmith.tasks.data.finding import find
from trtsmith.tasks.data.items import source_of
from trtsmith.tasks.data.lines import Record, in_words, record_of, records


class Item(NamedTuple):
    file: Readable
    which: Answer  # The keys of its answer that say where it is from.
    content: Any  # A text, messages, the file itself, or the `InputError` that reading it gave.
    columns: Mapping[str, Any]

    @property
    def where(self) -> str:
        if isinstance(self.file, InMemory) or "line" in self.which:
            return in_words(self.file, self.which.get("line"))
        return f"'{self.file}'"


def as_items(data: Any) -> Iterable[Any]:
    """In the data of a command, unlike among the items of `predict`, a string is a path."""
    is_one = isinstance(data, str | os.PathLike | bytes | Mapping | np.ndarray)
    listed = [data] if is_one or not isinstance(data, Iterable) else data
    return (Path(each) if isinstance(each, str) else each for each in listed)


def items_in(given: Iterable[Any], reads: str, columns: Sequence[str]) -> Iterator[Item]:
    for number, each in enumerate(given):
        if isinstance(each, tuple) and not isinstance(given, Sequence):
            each = tuple(map(copy.copy, each))  # The next item may come in the same array.
        source = source_of(InMemory(number, each), reads)
        if isinstance(source, InMemory):
            which: Answer = {"sample": number}
            yield (
                _text(source, which, columns)
                if reads == "text"
                else Item(source, which, source, {})
            )
            continue
        found = find(source, None if reads == "images" else reads, False)
        if found.kind != reads:
            raise InputError(f"'{source}' holds {found.kind}, and this bundle reads {reads}.")
        for file in found.files:
            which = {"file": file.relative_to(source).as_posix() if file != source else file.name}
            if reads == "text":
                yield from (_line(file, which, each) for each in records(file, columns))
            else:
                yield Item(file, which, file, {})


def _text(item: InMemory, which: Answer, columns: Sequence[str]) -> Item:
    try:
        if isinstance(item.content, Mapping) and "messages" in item.content:
            return Item(item, which, _messages(item), item.content)
        return _line(item, which, record_of(item.content, item, None, columns))
    except InputError as error:
        return Item(item, which, error, {})


def _line(file: Readable, which: Answer, record: Record | InputError) -> Item:
    if isinstance(record, InputError):
        return Item(file, which, record, {})
    which = which if record.line is None else which | {"line": record.line}
    content: Any = record.texts[0]
    if len(record.texts) > 1:
        content = InputError(
            f"{in_words(file, record.line)} is a pair, and this model takes one text. Join them, "
            "or name one with --columns."
        )
    return Item(file, which, content, record.columns)


def _messages(item: InMemory) -> list[dict[str, str]]:
    messages = item.content["messages"]
    if not (
        isinstance(messages, list | tuple)
        and messages
        and all(isinstance(each, Mapping) and set(each) == {"role", "content"} for each in messages)
    ):
        raise InputError(
            f'The messages of {item} are not as a chat has them. Give [{{"role": "user", '
            '"content": "..."}].'
        )
    for each in messages:  # Each value must be a text in UTF-8.
        record_of(each, item, None, ("role", "content"))
    return [dict(each) for each in messages]
