"""Text files as batches of tokens: a sample a line, or JSON Lines."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.core.shapes import Range
from trtsmith.errors import InputError, UnavailableError
from trtsmith.formats.processor import (
    MASK,
    TOKEN_INPUTS,
    Processor,
)
from trtsmith.tasks.contract import stated_task
from trtsmith.tasks.data.lengths import Item, Lengths
from trtsmith.tasks.data.limits import MAX_SCANNED
from trtsmith.tasks.data.lines import Texts, numbered_lines, parse_line

_CHARACTERS_A_TOKEN = 16  # More than most texts have.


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
    truncate: bool,
) -> Iterator[tuple[Arrays, list[Item]]]:
    longest = min(lengths.longest, processor.longest or lengths.longest)
    shortest = min(axis.min for axis in lengths.axes)
    encoder = _Encoder(processor, longest)
    task = stated_task(processor)
    may_cut = truncate or (longest == processor.longest and (not task or task.may_be_cut))

    def item(file: Path, line: int, texts: Texts) -> Item:
        where, details = f"Line {line} of '{file}'", dict[str, Any](line=line, **texts)
        if task and task.takes_pairs and len(texts) < 2:
            raise InputError(
                f"{where} is one text, and the model answers a question about another. Give a "
                '.jsonl file whose lines have "question" and "context".'
            )
        tokens, is_cut = encoder.encode(list(texts.values()), where)
        if is_cut and not may_cut:
            wider = ", build with a longer range" if longest != processor.longest else ""
            raise InputError(
                f"{where} has more than the {longest} tokens that the model takes. Split it"
                f"{wider}, or add --truncate."
            )
        if is_cut:
            details["truncated"] = True
            note(f"Texts of more than {longest} tokens, in '{file.name}', are cut to that length.")
        if len(tokens) < shortest and not processor.pads:
            raise InputError(
                f"{where} has {len(tokens)} tokens, and this model cannot be padded to the "
                f"{shortest} that its range needs. Build it with a lower minimum."
            )
        columns = tokens.ids, tokens.attention_mask, tokens.type_ids, range(len(tokens))
        inputs = {n: np.array(c, np.int64) for n, c in zip(TOKEN_INPUTS, columns, strict=True)}
        return Item(file, details, inputs, tokens)

    def outcomes(file: Path) -> Iterator[Item | InputError]:
        try:
            for number, line in numbered_lines(file):
                try:
                    yield item(file, number, parse_line(line, number, file))
                except InputError as error:
                    yield error
        except InputError as error:
            yield error

    def items() -> Iterator[Item]:
        for file in files:
            for each in outcomes(file):
                if isinstance(each, Item):
                    yield each
                else:
                    damaged(file, each)

    if MASK in lengths.names or not processor.pads:
        return lengths.batches(items(), processor.pad_id if processor.pads else None, longest)
    full = Lengths(lengths.names, lengths.batch, (Range.fixed(longest),))
    return full.batches(items(), processor.pad_id)  # As it was trained, with no mask.


class _Encoder:
    """Tokenises only as much of a text as the model takes. A language model keeps the end."""

    def __init__(self, processor: Processor, longest: int) -> None:
        self._whole, self._cutter = tokenizer_of(processor), tokenizer_of(processor)
        self._prompt, self._longest = processor.prompt, longest
        self._keeps_end = bool((task := stated_task(processor)) and task.keeps_the_end)
        self._cutter.enable_truncation(longest, direction="left" if self._keeps_end else "right")

    def encode(self, texts: Sequence[str], where: str) -> tuple[Any, bool]:
        """Return the tokens of a text or a pair, and whether they had to be cut."""
        parts = [self._enough_of(text, where) for text in (self._prompt + texts[0], *texts[1:])]
        if len(tokens := self._whole.encode(*parts)) <= self._longest:
            return tokens, False
        return self._cutter.encode(*parts), True

    def _enough_of(self, text: str, where: str) -> str:
        """Take twice the tokens that can count, so that the word at the cut is none of them."""
        size = min(_CHARACTERS_A_TOKEN * max(self._longest, 64), MAX_SCANNED)
        while len(text) > size:
            part = text[-size:] if self._keeps_end else text[:size]
            if len(self._whole.encode(part)) > 2 * self._longest:
                return part
            if size == MAX_SCANNED:
                raise InputError(
                    f"{where} needs more than {MAX_SCANNED:,} characters to be tokenised, the "
                    "limit for one sample. Split it."
                )
            size = min(4 * size, MAX_SCANNED)
        return text
