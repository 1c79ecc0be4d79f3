"""Texts as batches of tokens. One that is too long is cut, refused, or read in windows."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.core.files import Readable
from trtsmith.core.shapes import Range
from trtsmith.core.tensors import quoted
from trtsmith.errors import InputError, UnavailableError
from trtsmith.formats.processor import MASK, TOKEN_INPUTS, Processor
from trtsmith.tasks.contract import stated_task
from trtsmith.tasks.data.lengths import Item, Lengths
from trtsmith.tasks.data.limits import MAX_SCANNED
from trtsmith.tasks.data.lines import Record, is_known
from trtsmith.tasks.data.reading import Log, Reading

_CHARACTERS_A_TOKEN = 16  # More than most texts have.


@functools.lru_cache(8)
def tokenizer_of(stored: str | None, longest: int = 0, **truncation: Any) -> Any:
    """Open a processor's tokenizer, which cuts at the `longest` if that is given."""
    try:
        import tokenizers
    except ImportError as error:
        raise UnavailableError(
            "Text needs the model's tokenizer: pip install tokenizers"
        ) from error
    try:
        tokenizer = tokenizers.Tokenizer.from_str(str(stored))
    except Exception as error:  # It raises nothing more exact.
        raise UnavailableError(
            f"tokenizers {tokenizers.__version__} cannot read the model's tokenizer ({error}). "
            "Upgrade it: pip install --upgrade tokenizers"
        ) from error
    if longest:
        tokenizer.enable_truncation(longest, **truncation)
    return tokenizer


def read_texts(
    found: Iterable[tuple[Readable, Record | InputError]],
    reading: Reading,
    lengths: Lengths,
    overlap: float | None,
    log: Log,
) -> Iterator[tuple[Arrays, list[Item]]]:
    """With no `overlap`, a text is never read in windows."""
    processor = reading.processor
    assert processor is not None
    encoder = _Encoder(processor, reading, lengths, overlap)

    def items() -> Iterator[Item]:
        for file, record in found:
            try:
                if isinstance(record, InputError):
                    raise record
                own = encoder.items(record, log)
            except InputError as error:
                log.damaged(file, error)
            else:
                yield from own

    if MASK in lengths.names or not processor.pads:
        filler = processor.pad_id if processor.pads else None
        return lengths.batches(items(), filler, encoder.longest)
    full = Lengths(lengths.names, lengths.batch, (Range.fixed(encoder.longest),))
    return full.batches(items(), processor.pad_id)  # As it was trained, with no mask.


def prompt_of(processor: Processor, name: str | None) -> str:
    if name is None:
        return processor.prompt
    if name not in processor.prompts:
        known = f"Choose from {quoted(processor.prompts)}" if processor.prompts else "Drop --prompt"
        raise InputError(f"The model has no prompt {name!r}. {known}.")
    if processor.pools_after_prompt and processor.prompts[name] != processor.prompt:
        raise InputError(
            "This model's pooling leaves the prompt out, so its length is part of the graph. "
            f"Build it from its library's files, with --prompt {name}."
        )
    return processor.prompts[name]


class _Encoder:
    """Tokenises only as much of a text as the model gets to see."""

    def __init__(
        self, processor: Processor, reading: Reading, lengths: Lengths, overlap: float | None
    ) -> None:
        task = stated_task(processor)
        self.longest = longest = min(lengths.longest, processor.longest or lengths.longest)
        self._processor, self._prompt = processor, prompt_of(processor, reading.prompt)
        self._whole, self._shortest = (
            tokenizer_of(processor.tokenizer),
            min(a.min for a in lengths.axes),
        )
        self._takes_pairs = processor.takes_pairs or bool(task and task.takes_pairs)
        self._keeps_end = processor.cuts_the_start or bool(task and task.keeps_the_end)
        self._may_cut = reading.truncate or (
            longest == processor.longest and (not task or task.may_be_cut)
        )
        in_windows = task and task.has_windows and not reading.truncate
        self._shared = int(overlap * longest) if in_windows and overlap is not None else None

    def items(self, record: Record, log: Log) -> list[Item]:
        texts, where = [self._prompt + record.texts[0], *record.texts[1:]], record.where
        if len(record.columns) == 1 and record.line and not is_known(record.chosen[0]):
            log.note(f"{record.chosen[0]!r} is taken for the heading of '{record.file.name}'.")
        if self._takes_pairs and not (len(texts) == 2 and all(map(str.strip, record.texts))):
            raise InputError(
                f"{where} is one text, and the model takes a pair, such as a question and its "
                'context. Give "text" and "text_pair", or name two columns with --columns.'
            )
        parts, details = [self._enough_of(text, where) for text in texts], dict[str, Any]()
        windows, in_words = [self._whole.encode(*parts)], f"more than {self.longest} tokens"
        if len(windows[0]) > self.longest and self._shared is not None:
            windows = self._windows(texts, self._shared, where)
            details["windows"] = len(windows)
            log.note(f"Texts of {in_words} are read in windows, and arrays have a row for each.")
        elif len(windows[0]) > self.longest:
            windows, details["truncated"] = [self._cut(parts, where)], True
            log.note(f"Texts of {in_words} are cut to that length.")
        if len(windows[-1]) < self._shortest and not self._processor.pads:
            raise InputError(
                f"{where} has {len(windows[-1])} tokens, and this model cannot be padded to the "
                f"{self._shortest} that its range needs. Build it with a lower minimum."
            )
        details = ({"line": record.line} if record.line else {}) | details
        return [
            Item(record.file, details, _inputs(each), each, record, each is windows[-1])
            for each in windows
        ]

    def _cut(self, parts: Sequence[str], where: str) -> Any:
        if not self._may_cut:
            wider = ", build with a longer range" * (self.longest != self._processor.longest)
            raise InputError(
                f"{where} has more than the {self.longest} tokens that the model takes. Split it"
                f"{wider}, or add --truncate."
            )
        side = "left" if self._keeps_end else "right"
        return tokenizer_of(self._processor.tokenizer, self.longest, direction=side).encode(*parts)

    def _windows(self, texts: Sequence[str], shared: int, where: str) -> list[Any]:
        """Slide over the last text. A question stands whole in each window."""
        if sum(map(len, texts)) > MAX_SCANNED:
            raise _too_long(where)
        beside = self._whole.encode(*(self._enough_of(text, where) for text in texts[:-1]), "")
        if self.longest - len(beside) <= shared:
            raise InputError(
                f"{where} needs windows of {self.longest} tokens, and what stands in each leaves "
                "them no room to advance. Lower --overlap, or build with a longer range."
            )
        strategy = "only_second" if len(texts) > 1 else "only_first"
        slider = tokenizer_of(
            self._processor.tokenizer, self.longest, stride=shared, strategy=strategy
        )
        first = slider.encode(*texts)
        return [first, *first.overflowing]

    def _enough_of(self, text: str, where: str) -> str:
        """Take twice the tokens that can count, so that the word at the cut is none of them."""
        size = min(_CHARACTERS_A_TOKEN * max(self.longest, 64), MAX_SCANNED)
        while len(text) > size:
            part = text[-size:] if self._keeps_end else text[:size]
            if len(self._whole.encode(part)) > 2 * self.longest:
                return part
            if size == MAX_SCANNED:
                raise _too_long(where)
            size = min(4 * size, MAX_SCANNED)
        return text


def _inputs(tokens: Any) -> Arrays:
    columns = tokens.ids, tokens.attention_mask, tokens.type_ids, range(len(tokens))
    return {n: np.array(c, np.int64) for n, c in zip(TOKEN_INPUTS, columns, strict=True)}


def _too_long(where: str) -> InputError:
    return InputError(
        f"{where} needs more than {MAX_SCANNED:,} characters to be tokenised, the limit for one "
        "sample. Split it."
    )
