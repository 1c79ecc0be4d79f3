"""The samples of a text file: one a line, as plain text or as JSON Lines."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from trtsmith.core.files import open_text
from trtsmith.errors import InputError
from trtsmith.tasks.data.limits import MAX_LINE

Texts = dict[str, str]  # One text or a pair, under the keys that the file has for them.

_KEYS = (("question", "context"), ("text", "text_pair"), ("text",))
_FORMS = (
    'Write each line as {"text": "..."}, {"text": "...", "text_pair": "..."} or '
    '{"question": "...", "context": "..."}.'
)
_NOT_TEXT = re.compile("[\\ud800-\\udfff]")  # What bytes of another encoding have become.
_CHUNK = 1 << 20


def numbered_lines(file: Path) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank. Of one beyond the limit, only its start is read."""
    number = 0
    try:
        with open_text(file, "surrogateescape") as text:
            while line := text.readline(MAX_LINE + 1):
                number += 1
                if not line.isspace():
                    yield number, line.removesuffix("\n")
                while line and not line.endswith("\n"):
                    line = text.readline(_CHUNK)
    except UnicodeError as error:
        raise InputError(
            f"The rest of '{file}', after line {number}, is not text. Save it in UTF-8."
        ) from error


def count_lines(file: Path) -> int:
    """Count the samples, as far as the first line that is too long."""
    count = 0
    with contextlib.suppress(InputError):
        for count, (_, line) in enumerate(numbered_lines(file), 1):  # noqa: B007
            if len(line) > MAX_LINE:
                break
    return count


def parse_line(line: str, number: int, file: Path) -> Texts:
    where = f"Line {number} of '{file}'"
    if len(line) > MAX_LINE:
        raise InputError(f"{where} has more than {MAX_LINE:,} characters, the limit. Split it.")
    texts = {"text": line} if file.suffix.lower() == ".txt" else _from_json(line, where)
    if "\0" in line or any(map(_NOT_TEXT.search, texts.values())):
        raise InputError(f"{where} is not text in UTF-8. Save the file in that encoding.")
    return texts


def _from_json(line: str, where: str) -> Texts:
    try:
        found = json.loads(line)
    except (RecursionError, ValueError) as error:
        raise InputError(f"{where} is not JSON that can be read: {error}. {_FORMS}") from error
    if isinstance(found, str):
        found = {"text": found}
    elif isinstance(found, list) and len(found) == 2:
        found = dict(zip(_KEYS[1], found, strict=True))
    for keys in _KEYS if isinstance(found, dict) else ():
        if all(found.get(key) is not None for key in keys):
            if all(isinstance(found[key], str) for key in keys):
                return {key: found[key] for key in keys}
            break
    raise InputError(f"{where} holds no text or pair of texts. {_FORMS}")
