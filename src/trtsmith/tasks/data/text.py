"""Texts as batches of tokens. One that is too long is cut, refused, or read in windows."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from trtsmith.core.files import Readable
from trtsmith.core.shapes import Range
from trtsmith.core.tensors import quoted
from trtsmith.errors import InputError, UnavailableError
from trtsmith.formats.processor import MASK, TOKEN_INPUTS, Processor
from trtsmith.tasks.contract import stated_task
from trtsmith.tasks.data.lengths import Group, Item, Lengths
from trtsmith.tasks.data.limits import MAX_SCANNED
from trtsmith.tasks.data.lines import Record, is_known
from trtsmith.tasks.data.reading import Log, Reading
from trtsmith.tasks.data.token_windows import windows_over

_CHARACTERS_A_TOKEN = 16  # More than most texts have.
_MOST_TEXTS, _MOST_CHARACTERS = 2048, 1 << 19

T = TypeVar("T")
Found = tuple[Readable, Record | InputError]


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
    found: Iterable[Found],
    reading: Reading,
    lengths: Lengths,
    overlap: float | None,
    log: Log,
) -> Generator[Group, None, None]:
    """With no `overlap`, a text is never read in windows."""
    processor = reading.processor
    assert processor is not None
    encoder = _Encoder(processor, reading, lengths, overlap)
    filler = processor.pad_id if processor.pads else None

    def stretches() -> Iterator[list[Item]]:
        """The texts before a bad one are still run."""
        for stretch in _stretches(found):
            items = list[Item]()
            for file, outcome in encoder.outcomes(stretch, log):
                if not isinstance(outcome, InputError):
                    items += outcome
                    continue
                try:
                    log.damaged(file, outcome)
                except InputError:
                    yield items
                    raise
            yield items

    if filler is not None and MASK not in lengths.names:  # As it was trained, with no mask.
        lengths = Lengths(lengths.names, lengths.batch, (Range.fixed(encoder.longest),))
    elif filler is not None and reading.may_sort:
        for items in stretches():
            yield from lengths.sorted_batches(items, filler, encoder.longest)
        return
    yield from lengths.batches(itertools.chain.from_iterable(stretches()), filler, encoder.longest)


def _stretches(found: Iterable[Found]) -> Iterator[list[Found]]:
    """Gather the texts that are tokenised and sorted together."""
    stretch, size = list[Found](), 0
    for each in found:
        stretch.append(each)
        size += sum(map(len, each[1].texts)) if isinstance(each[1], Record) else 0
        if len(stretch) == _MOST_TEXTS or size > _MOST_CHARACTERS:
            yield stretch
            stretch, size = [], 0
    yield stretch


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
        self._names, self._needs_offsets = lengths.names, bool(task and task.has_windows)
        in_windows = task and task.has_windows and not reading.truncate
        self._shared = int(overlap * longest) if in_windows and overlap is not None else None

    def outcomes(
        self, stretch: Sequence[Found], log: Log
    ) -> Iterator[tuple[Readable, list[Item] | InputError]]:
        """Tokenise all at once, on all cores."""
        parts = [
            r if isinstance(r, InputError) else _attempt(self._parts, r, log) for _, r in stretch
        ]
        encode = self._whole.encode_batch if self._needs_offsets else self._whole.encode_batch_fast
        encoded = iter(
            encode([p[0] if len(p) == 1 else tuple(p) for p in parts if isinstance(p, list)])
        )
        for (file, record), own in zip(stretch, parts, strict=True):
            yield (
                file,
                own
                if isinstance(own, InputError)
                else _attempt(self._items, record, own, next(encoded), log),
            )

    def _texts(self, record: Record) -> list[str]:
        first, *second = record.texts
        return [self._prompt + first, *second]

    def _parts(self, record: Record, log: Log) -> list[str]:
        texts = self._texts(record)
        if len(record.columns) == 1 and record.line and not is_known(record.chosen[0]):
            log.note(f"{record.chosen[0]!r} is taken for the heading of '{record.file.name}'.")
        if self._takes_pairs and not (len(texts) == 2 and all(map(str.strip, record.texts))):
            raise InputError(
                f"{record.where} is one text, and the model takes a pair, such as a question and "
                'its context. Give "text" and "text_pair", or name two columns with --columns.'
            )
        return [self._enough_of(text, record) for text in texts]

    def _items(self, record: Record, parts: Sequence[str], tokens: Any, log: Log) -> list[Item]:
        windows, details = [tokens], dict[str, Any]({"line": record.line} if record.line else {})
        if len(tokens) > self.longest:
            those = f"Texts of more than {self.longest} tokens"
            if self._shared is None:
                windows, details["truncated"] = [self._cut(parts, record.where)], True
                log.note(f"{those} are cut to that length.")
            else:
                windows = self._windows(record, self._shared)
                details["windows"] = len(windows)
                log.note(f"{those} are read in windows, and arrays have a row for each.")
        if len(windows[-1]) < self._shortest and not self._processor.pads:
            raise InputError(
                f"{record.where} has {len(windows[-1])} tokens, and this model cannot be padded "
                f"to the {self._shortest} that its range needs. Build it with a lower minimum."
            )
        return [
            Item(
                record.file, details, _inputs(each, self._names), each, record, each is windows[-1]
            )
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

    def _windows(self, record: Record, shared: int) -> list[Any]:
        """Slide over the last text. A question stands whole in each window."""
        texts, where = self._texts(record), record.where
        if sum(map(len, texts)) > MAX_SCANNED:
            raise _too_long(where)
        if not (windows := windows_over(self._whole.encode(*texts), self.longest, shared)):
            raise InputError(
                f"{where} needs windows of {self.longest} tokens, and what stands in each leaves "
                "them no room to advance. Lower --overlap, or build with a longer range."
            )
        return windows

    def _enough_of(self, text: str, record: Record) -> str:
        """Take twice the tokens that can count, so that the word at the cut is none of them."""
        size = min(_CHARACTERS_A_TOKEN * max(self.longest, 64), MAX_SCANNED)
        while len(text) > size:
            part = text[-size:] if self._keeps_end else text[:size]
            if len(self._whole.encode(part)) > 2 * self.longest:
                return part
            if size == MAX_SCANNED:
                raise _too_long(record.where)
            size = min(4 * size, MAX_SCANNED)
        return text


def _inputs(tokens: Any, names: Sequence[str]) -> dict[str, Sequence[int]]:
    count = len(tokens)
    columns = tokens.ids, [1] * count, tokens.type_ids, range(count)
    return {name: each for name, each in zip(TOKEN_INPUTS, columns, strict=True) if name in names}


def _attempt(work: Callable[..., T], *given: Any) -> T | InputError:
    try:
        return work(*given)
    except InputError as error:
        return error


def _too_long(where: str) -> InputError:
    return InputError(
        f"{where} needs more than {MAX_SCANNED:,} characters to be tokenised, the limit for one "
        "sample. Split it."
    )
