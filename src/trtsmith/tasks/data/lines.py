"""The samples of a text file: one a line, as plain text or as JSON Lines, or one a row."""

import contextlib
import csv
import functools
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from trtsmith.core.files import InMemory, Readable, open_text
from trtsmith.core.tensors import quoted
from trtsmith.errors import InputError
from trtsmith.tasks.data.limits import MAX_LINE

PAIR = ("text", "text_pair")
_KNOWN = (
    ("question", "context"), PAIR, ("text",), ("query", "passage"), ("query", "document"),
    ("sentence1", "sentence2"), ("premise", "hypothesis"), ("sentence",),
)  # fmt: skip
_TABLES = ".csv", ".tsv"
_MARKS = ",;\t"  # Where a comma marks decimals, a spreadsheet takes ";".
# Spreadsheets quote some cells of a .tsv, and other programs none. A quoted one holds no tab.
_CELL = re.compile(r'(?:"((?:[^"\t]|"")*)"|([^\t\r\n]*))(\t|\r\n|\r|\n|\Z)')
_OPENS, _GOES_ON = re.compile(r'(?:\A|\t)"(?:[^"\t]|"")*\Z'), re.compile(r'(?:[^"\t]|"")*')
_NOT_TEXT = re.compile("[\\ud800-\\udfff\\0]")  # What bytes of another encoding have become.
_CHUNK = 1 << 20


@dataclass(slots=True)
class Record:
    """A text or a pair, with all that stands beside it."""

    file: Readable
    line: int | None
    columns: Mapping[str, Any]
    texts: tuple[str, ...]  # Those of the columns that the model reads.


def in_words(file: Readable, line: int | None) -> str:
    """Name a sample at the start of a sentence."""
    return str(file).capitalize() if line is None else f"Line {line} of '{file}'"


def records(file: Path, named: Sequence[str]) -> Iterator[Record | InputError]:
    """Yield each sample, or what is wrong with it. The columns to read may be `named`."""
    suffix, is_first = file.suffix.lower(), True
    if named and suffix == ".txt":
        raise InputError(f"'{file}' has a text on each line, and no columns. Drop --columns.")
    try:
        if suffix in _TABLES:
            yield from _rows(file, named)
            return
        for number, line in _lines(file):
            try:
                if not line.isspace():
                    line = _checked(line.rstrip("\r\n"), file, number)
                    if suffix == ".txt":
                        yield Record(file, number, {"text": line}, (line,))
                    else:
                        found = _from_json(line, file, number)
                        if is_first and isinstance(found, dict) and not named:
                            named = _only_column(found)
                        is_first = False
                        yield record_of(found, file, number, named)
            except InputError as error:
                yield error
    except InputError as error:
        yield error


def count_records(file: Path) -> int:
    """Count the samples roughly, as far as the first line that is too long."""
    count = 0
    with contextlib.suppress(InputError):
        for _, line in _lines(file):
            if len(line) > MAX_LINE:
                break
            count += not line.isspace()
    return count - (file.suffix.lower() in _TABLES)


def record_of(found: Any, file: Readable, line: int | None, named: Sequence[str]) -> Record:
    """Read a text, a pair, or a dict of columns."""
    if isinstance(found, str):
        found, named = {"text": found}, ()
    elif isinstance(found, (list, tuple)) and len(found) == 2:
        found, named = dict(zip(PAIR, found, strict=True)), PAIR
    elif not isinstance(found, (dict, Mapping)):  # The first is quicker to tell.
        forms = "a string, a pair of them, or " + (
            "a dict" if isinstance(file, InMemory) else "an object"
        )
        raise InputError(f"{in_words(file, line)} holds no text. Give {forms} of columns.")
    present, texts = tuple([name for name in found if found[name] is not None]), []
    for name in _chosen(present, tuple(named)) or _refuse(present, named, in_words(file, line)):
        if not isinstance(text := found[name], str):
            raise InputError(
                f"{in_words(file, line)} holds no text under {name!r}. Write it as a string."
            )
        texts.append(_checked(text, file, line))
    return Record(file, line, found, tuple(texts))


@functools.lru_cache(16)
def is_known(name: str) -> bool:
    return any(_plain(name) in names for names in _KNOWN)


def _plain(name: Any) -> str:
    return str(name).strip().lower()


def _only_column(names: Collection[str]) -> list[str]:
    """A file of one column needs no known name for it."""
    return [name for name in names if len(names) == 1 and not is_known(name)]


@functools.lru_cache(64)
def _chosen(present: tuple[str, ...], named: tuple[str, ...]) -> tuple[str, ...]:
    """Name the columns that the model reads, if they are there."""
    own = {_plain(name): name for name in present} | {name: name for name in present}
    for names in [named] if named else _KNOWN:
        if all(name in own or _plain(name) in own for name in names):
            return tuple(own[name] if name in own else own[_plain(name)] for name in names)
    return ()


def _refuse(present: Sequence[str], named: Sequence[str], where: str) -> NoReturn:
    lacks = f"lacks one of {quoted(named)}" if named else "holds no text under a known name"
    raise InputError(
        f"{where} {lacks}: it has {quoted(present) or 'nothing'}. Name the text, or the two of a "
        "pair, with --columns."
    )


def _lines(file: Path) -> Iterator[tuple[int, str]]:
    """Yield each line with its end. Of one beyond the limit, only its start is read."""
    number = 0
    try:
        with open_text(file, "surrogateescape", newline="") as text:
            while line := text.readline(MAX_LINE + 2):
                yield (number := number + 1), line
                while line and line[-1] not in "\n\r":
                    line = text.readline(_CHUNK)
    except UnicodeError as error:
        raise InputError(
            f"The rest of '{file}', after line {number}, is not text. Save it in UTF-8."
        ) from error


def _checked(text: str, file: Readable, line: int | None) -> str:
    if len(text) > MAX_LINE:
        limit = f"{MAX_LINE:,} characters, the limit"
        raise InputError(f"{in_words(file, line)} has more than {limit}. Split it.")
    if "\0" in text if text.isascii() else _NOT_TEXT.search(text):
        raise InputError(f"{in_words(file, line)} is not text in UTF-8. Save it in that encoding.")
    return text


def _from_json(line: str, file: Path, number: int) -> Any:
    try:
        try:
            return msgspec.json.decode(line)
        except msgspec.DecodeError:  # Python's own reader is slower, and takes more, such as NaN.
            return json.loads(line)
    except (RecursionError, ValueError) as error:
        raise InputError(
            f"{in_words(file, number)} is not JSON that can be read: {error}. Write each line like "
            '{"text": "..."}, or give plain lines in a .txt.'
        ) from error


def _rows(file: Path, named: Sequence[str]) -> Iterator[Record | InputError]:
    """Read a table whose first row names the columns."""
    found = _tabbed_cells(file) if file.suffix.lower() == ".tsv" else _cells(file)
    rows = (row for row in found if any(map(str.strip, row[1])))
    if not (first := next(rows, None)):
        return
    where, header = in_words(file, first[0]), first[1]
    _checked("".join(header), file, first[0])
    if twice := {name for name in header if name and header.count(name) > 1}:
        raise InputError(f"{where} names the column {quoted(sorted(twice))} twice. Rename one.")
    present = tuple(filter(None, header))
    named = named or (present if len(present) == 1 else ())
    chosen = _chosen(present, tuple(named)) or _refuse(present, named, where)
    nameless = [f"column {index}" for index, name in enumerate(header, 1) if not name]
    header = [name or f"column {index}" for index, name in enumerate(header, 1)]
    for number, cells in rows:
        try:
            _checked("".join(cells), file, number)
            if len(cells) != len(header):
                if any(cells[len(header) :]):
                    raise InputError(
                        f"{in_words(file, number)} has {len(cells)} cells, and the first row names "
                        f"{len(header)}. Put a text that holds a separator in double quotes."
                    )
                cells += [""] * (len(header) - len(cells))
            columns = dict(zip(header, cells, strict=False))
            for name in nameless:
                if not columns[name] and name not in present:
                    del columns[name]
            yield Record(file, number, columns, tuple([columns[name] for name in chosen]))
        except InputError as error:
            yield error


def _tabbed_cells(file: Path) -> Iterator[tuple[int, list[str]]]:
    lines = _lines(file)
    for start, line in lines:
        if '"' not in line:
            yield start, line.rstrip("\r\n").split("\t")
            continue
        held, size, is_open = [line], len(line), _OPENS.search(line)
        while is_open and size <= MAX_LINE and (line := next(lines, (0, ""))[1]):
            held.append(line)
            size, is_open = size + len(line), _GOES_ON.fullmatch(line) or _OPENS.search(line)
        cells, number = list[str](), start
        for cell in _CELL.finditer("".join(held)):
            cells.append(cell[2] if cell[1] is None else cell[1].replace('""', '"'))
            number += len(re.findall(r"\r\n|\r|\n", cell[0]))
            if cell[3] != "\t":
                yield start, cells
                cells, start = [], number


def _cells(file: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield each row, with the line that it starts on."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    first = next((line for _, line in _lines(file) if line.strip()), "")
    mark = max(_MARKS, key=re.sub(r'"[^"]*"', "", first).count)
    reader = csv.reader((line for _, line in _lines(file)), delimiter=mark, strict=True)
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"The rest of '{file}', from line {start}, is no table: {error}. Save it from a "
            "spreadsheet, which doubles the quotes within a quoted cell."
        ) from error
