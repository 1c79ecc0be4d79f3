"""Text files as batches of tokens: a sample a line, or JSON Lines."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.core.processor import MASK, SPAN, TOKEN_INPUTS, Processor
from trtsmith.core.shapes import Range
from trtsmith.data.lengths import Item, Lengths
from trtsmith.errors import InputError, UnavailableError

Texts = dict[str, str]  # One text or a pair, under the keys that the file has for them.

_KEYS = (("question", "context"), ("text", "text_pair"), ("text",))
_FORMS = (
    'Write each line as {"text": "..."}, {"text": "...", "text_pair": "..."} or '
    '{"question": "...", "context": "..."}.'
)


def tokenizer_of(processor: Processor) -> Any:
    try:
        import tokenizers
    except ImportError as error:
        raise UnavailableError(
            "Text needs the model's tokenizer: pip install tokenizers"
        ) from error
    try:
        return tokenizers.Tokenizer.from_str(str(processor.tokenizer))
    except Exception as error:  # It raises nothing more exact.
        raise UnavailableError(
            f"tokenizers {tokenizers.__version__} cannot read the model's tokenizer ({error}). "
            "Upgrade it: pip install --upgrade tokenizers"
        ) from error


def read_texts(
    files: Sequence[Path],
    processor: Processor,
    lengths: Lengths,
    note: Callable[[str], None],
    damaged: Callable[[Path, InputError], None],
) -> Iterator[tuple[Arrays, list[Item]]]:
    longest = min(lengths.longest, processor.longest or lengths.longest)
    shortest = min(axis.min for axis in lengths.axes)
    tokenizer, cutter = tokenizer_of(processor), tokenizer_of(processor)
    cutter.enable_truncation(longest)

    def item(file: Path, line: int, texts: Texts) -> Item:
        first, *second = texts.values()
        if processor.task == SPAN and not second:
            raise InputError(
                f"Line {line} of '{file}' is one text, and the model answers a question about "
                'another. Give a .jsonl file whose lines have "question" and "context".'
            )
        details: dict[str, Any] = {"line": line, **texts}
        if len(tokens := tokenizer.encode(processor.prompt + first, *second)) > longest:
            tokens, details["truncated"] = cutter.encode(processor.prompt + first, *second), True
            note(f"Texts of more than {longest} tokens, in '{file.name}', are cut to that length.")
        if len(tokens) < shortest and not processor.pads:
            raise InputError(
                f"Line {line} of '{file}' has {len(tokens)} tokens, and this model cannot be "
                f"padded to the {shortest} that its range needs. Build it with a lower minimum."
            )
        columns = tokens.ids, tokens.attention_mask, tokens.type_ids, range(len(tokens))
        inputs = {n: np.array(c, np.int64) for n, c in zip(TOKEN_INPUTS, columns, strict=True)}
        return Item(file, details, inputs, tokens)

    def items() -> Iterator[Item]:
        for file in files:
            try:
                yield from (item(file, *sample) for sample in _samples(file))
            except InputError as error:
                damaged(file, error)

    if MASK in lengths.names or not processor.pads:
        return lengths.batches(items(), processor.pad_id if processor.pads else None, longest)
    full = Lengths(lengths.names, lengths.batch, (Range.fixed(longest),))
    return full.batches(items(), processor.pad_id)  # As it was trained, with no mask.


def count_texts(file: Path) -> int:
    with file.open("rb") as lines:
        return sum(1 for line in lines if line.strip())


def _samples(file: Path) -> Iterator[tuple[int, Texts]]:
    """Yield each line that is not blank, with its number."""
    is_json = file.suffix.lower() != ".txt"
    try:
        with file.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if "\0" in line:  # UTF-16 with no byte order mark.
                    raise UnicodeError
                if line.strip():
                    text = line.rstrip("\n")
                    yield number, _parsed(text, number, file) if is_json else {"text": text}
    except UnicodeError as error:
        raise InputError(f"'{file}' is not text in UTF-8. Save it in that encoding.") from error


def _parsed(line: str, number: int, file: Path) -> Texts:
    try:
        found = json.loads(line)
    except ValueError as error:
        raise InputError(f"Line {number} of '{file}' is not JSON: {error}. {_FORMS}") from error
    if isinstance(found, str):
        found = {"text": found}
    elif isinstance(found, list) and len(found) == 2:
        found = dict(zip(_KEYS[1], found, strict=True))
    for keys in _KEYS if isinstance(found, dict) else ():
        if all(found.get(key) is not None for key in keys):
            if all(isinstance(found[key], str) for key in keys):
                return {key: found[key].encode().decode() for key in keys}  # No lone surrogates.
            break
    raise InputError(f"Line {number} of '{file}' holds no text or pair of texts. {_FORMS}")
