"""What a caller has in memory, or lists file by file, read just as a folder of it is."""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trtsmith.core.files import InMemory, Readable, existing_file
from trtsmith.core.state import refuse_state
from trtsmith.core.tensors import TensorSpec
from trtsmith.errors import InputError
from trtsmith.formats.options.groups import Preprocessing
from trtsmith.formats.processor import Processor
from trtsmith.formats.records import Steps
from trtsmith.tasks.data.files import Files
from trtsmith.tasks.data.finding import kind_of
from trtsmith.tasks.data.lines import Record, record_of
from trtsmith.tasks.data.reading import Reading

_FORMS = {
    "text": "a string, a pair of strings, a dict of columns, or a file as a Path",
    "audio": "(samples, rate), or a file as a Path or as bytes",
    "images": "a PIL image, a UINT8 array, or a file as a Path or as bytes",
}


class Neighbours(NamedTuple):
    """Items or files that may share batches."""

    kind: str
    sources: Sequence[Readable]


def require_items(processor: Processor | None, inputs: Sequence[TensorSpec], advice: str) -> None:
    refuse_state(inputs, "a server of answers")
    if not (processor and processor.reads) and [len(each.shape) for each in inputs] != [4]:
        raise InputError(f"This model takes arrays, and no texts, pictures or audio. {advice}")


def require_a_list(items: Any) -> None:
    is_array = getattr(items, "dtype", None) == np.uint8 and np.ndim(items) < 4
    if is_array or isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise InputError("predict takes a list of items. For a single one, write predict([item]).")


def parts_of(items: Any, reads: str | None) -> list[Neighbours | Path]:
    """Sort them into a dataset's parts. `reads` is the kind that the model's processor takes."""
    kind = reads or "images"
    require_a_list(items)

    def is_one_sample(source: Readable) -> bool:
        return isinstance(source, InMemory) or kind_of(source, reads) == kind != "text"

    parts: list[Any] = []
    sources = (source_of(InMemory(*each), kind) for each in enumerate(items))
    for share_batches, group in itertools.groupby(sources, is_one_sample):
        run = list(group)
        parts += [Neighbours(kind, run)] if share_batches else run
    return parts


def with_neighbours(parts: Sequence[Any], processor: Processor | None) -> Iterator[Any]:
    """Join the pictures, videos or recordings that are listed one after another."""

    def shared_kind(part: Any) -> str | None:
        is_file = isinstance(part, str | os.PathLike) and os.path.isfile(part)
        kind = kind_of(Path(part), processor.reads if processor else None) if is_file else None
        return kind if kind in ("images", "videos", "audio") else None

    for kind, group in itertools.groupby(parts, shared_kind):
        run = list(group)
        if kind and len(run) > 1:
            yield Neighbours(kind, [existing_file(each, "data file") for each in run])
        else:
            yield from run


def source_of(item: InMemory, kind: str) -> Readable:
    content = item.content
    if isinstance(content, os.PathLike):
        return Path(content) if os.path.isdir(content) else existing_file(content, "data file")
    if isinstance(content, bytes | bytearray | memoryview):
        stored = bytes(content)
        text = kind == "text"
        return InMemory(
            item.number, stored.decode("utf-8-sig", "surrogateescape") if text else stored
        )
    pillow = sys.modules.get("PIL.Image")
    suits = {
        "text": isinstance(content, str | list | tuple | Mapping),
        "audio": isinstance(content, tuple) and len(content) == 2,
        "images": isinstance(content, np.ndarray) or (pillow and isinstance(content, pillow.Image)),
    }
    if not suits[kind]:
        raise InputError(
            f"Item {item.number} is of type {type(content).__name__}, and this model takes "
            f"{_FORMS[kind]}."
        )
    return item


class Items(Files):
    def __init__(
        self, given: Neighbours, how: Preprocessing, steps: Steps | None, reading: Reading
    ) -> None:
        self._given = given
        super().__init__("", how, steps, reading)

    def _find(self) -> None:
        self.kind, sources = self._given
        if len(paths := [each for each in sources if isinstance(each, Path)]) == len(sources):
            self.files = paths

    @property
    def _sources(self) -> Sequence[Readable]:
        return self.files or self._given.sources

    def records(self) -> Iterator[tuple[Readable, Record | InputError]]:
        for item in self._sources:
            assert isinstance(item, InMemory)
            try:
                yield item, record_of(item.content, item, None, self._reading.columns)
            except InputError as error:
                yield item, error

    @property
    def is_one_item(self) -> bool:
        return len(self._sources) == 1

    def expected_items(self) -> int:
        return super().expected_items() if self.files else len(self._sources)

    def _name(self, file: Readable) -> str:
        return file.name
