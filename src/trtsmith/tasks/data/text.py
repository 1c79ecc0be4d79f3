"""Texts as batches of tokens. One that is too long is cut, refused, or read in windows."""

import contextlib
import functools
import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from trtsmith.core.files import Readable
from trtsmith.core.shapes import Range
from trtsmith.core.tensors import quoted
from trtsmith.errors import InputError, UnavailableError
from trtsmith.formats.processor import MASK, Processor
from trtsmith.tasks.contract import stated_task
from trtsmith.tasks.data.ahead import in_order
from trtsmith.tasks.data.contents import Contents, Item
from trtsmith.tasks.data.lengths import Group, Lengths
from trtsmith.tasks.data.limits import MAX_SCANNED
from trtsmith.tasks.data.lines import Record, in_words, is_known
from trtsmith.tasks.data.reading import Log, Reading
from trtsmith.tasks.data.token_windows import windows_over

_CHARACTERS_A_TOKEN = 16  # More than most texts have.
_MOST_TEXTS, _MOST_CHARACTERS = 4096, 1 << 19  # In a stretch.
_AHEAD = 2  # Stretches. With one more in its queue, the tokenizer's thread never waits for work.

Found = tuple[Readable, Record | InputError]
Parts = str | tuple[str, ...]  # A text or a pair, as the tokenizer takes it.


class _Stretch(NamedTuple):
    """Neighbours that are tokenised and sorted together."""

    contents: Contents
    parts: list[Parts]
    errors: dict[int, InputError]  # By place. An empty text stands there.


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
    encoder = _Encoder(processor, reading, lengths, overlap, log)
    filler = processor.pad_id if processor.pads else None
    with contextlib.closing(_tokenised(found, encoder)) as stretches:
        fitted = itertools.chain.from_iterable(map(encoder.fitted, stretches))
        if filler is not None and MASK not in lengths.names:  # As it was trained, with no mask.
            lengths = Lengths(lengths.names, lengths.batch, (Range.fixed(encoder.longest),))
        elif filler is not None and reading.may_sort:
            yield from lengths.sorted_batches(fitted, filler, encoder.longest)
            return
        yield from lengths.batches(itertools.chain.from_iterable(fitted), filler, encoder.longest)


def _tokenised(found: Iterable[Found], encoder: "_Encoder") -> Generator[_Stretch, None, None]:
    """Tokenise ahead, on a thread that does nothing else.

    The tokenizer works on all cores without the interpreter's lock. Any Python on that thread
    would take the lock from the one that feeds the model, for milliseconds at a time.
    """
    jobs = (functools.partial(encoder.tokenise, each) for each in encoder.stretches(found))
    if len(first := list(itertools.islice(jobs, 2))) < 2:
        yield from (job() for job in first)
    else:
        yield from in_order(itertools.chain(first, jobs), 1, _AHEAD)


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
        self,
        processor: Processor,
        reading: Reading,
        lengths: Lengths,
        overlap: float | None,
        log: Log,
    ) -> None:
        task = stated_task(processor)
        self.longest = longest = min(lengths.longest, processor.longest or lengths.longest)
        self._processor, self._prompt = processor, prompt_of(processor, reading.prompt)
        self._whole, self._log = tokenizer_of(processor.tokenizer), log
        self._shortest = 0 if processor.pads else min(axis.min for axis in lengths.axes)
        self._surely_enough = min(_CHARACTERS_A_TOKEN * max(longest, 64), MAX_SCANNED)
        self._takes_pairs = processor.takes_pairs or bool(task and task.takes_pairs)
        self._keeps_end = processor.cuts_the_start or bool(task and task.keeps_the_end)
        self._may_cut = reading.truncate or (
            longest == processor.longest and (not task or task.may_be_cut)
        )
        self._needs_offsets = bool(task and task.has_windows)
        in_windows = task and task.has_windows and not reading.truncate
        self._shared = int(overlap * longest) if in_windows and overlap is not None else None

    def stretches(self, found: Iterable[Found]) -> Iterator[_Stretch]:
        waiting = iter(found)
        while (stretch := self._next_stretch(waiting)).parts:
            yield stretch

    def _next_stretch(self, found: Iterator[Found]) -> _Stretch:
        files, details, texts, columns, parts, errors, size = [], [], [], [], [], {}, 0
        for file, record in itertools.islice(found, _MOST_TEXTS):
            try:
                if isinstance(record, InputError):
                    raise record
                parts.append(self._parts(record))
            except InputError as error:
                errors[len(parts)], record = error, Record(file, None, {}, ("",))
                parts.append("")
            files.append(file)
            details.append({"line": record.line} if record.line else {})
            texts.append(record.texts)
            columns.append(record.columns)
            for text in record.texts:
                size += len(text)
            if size > _MOST_CHARACTERS:
                break
        contents = Contents(files, details, [None] * len(files), [], texts, columns)
        return _Stretch(contents, parts, errors)

    def tokenise(self, stretch: _Stretch) -> _Stretch:
        encode = self._whole.encode_batch if self._needs_offsets else self._whole.encode_batch_fast
        stretch.contents.tokens.extend(encode(stretch.parts))
        return stretch

    def fitted(self, stretch: _Stretch) -> Iterator[Contents]:
        """Yield its texts once, all within the range. Those before a bad one are still run."""
        (contents, parts, errors), kept, start = stretch, Contents(), 0
        lengths = np.fromiter(map(len, contents.tokens), np.int64, len(contents))
        outside = np.flatnonzero((lengths < self._shortest) | (lengths > self.longest))
        try:
            for place in sorted({*errors, *outside.tolist()}):
                kept.extend(contents, start, place)
                start = place + 1
                try:
                    if place in errors:
                        raise errors[place]
                    kept.extend(Contents.of(self._into_range(contents[place], parts[place])))
                except InputError as error:
                    self._log.damaged(contents.files[place], error)
        except InputError:
            yield kept
            raise
        kept.extend(contents, start)
        yield kept

    def _parts(self, record: Record) -> Parts:
        texts = record.texts
        if record.line and len(record.columns) == 1:
            (name,) = record.columns
            if not is_known(name):
                self._log.note(f"{name!r} is taken for the heading of '{record.file.name}'.")
        if self._takes_pairs and not (len(texts) == 2 and all(map(str.strip, texts))):
            raise InputError(
                f"{in_words(record.file, record.line)} is one text, and the model takes a pair, "
                'such as a question and its context. Give "text" and "text_pair", or name two '
                "columns with --columns."
            )
        first = self._enough_of(self._prompt + texts[0], record)
        return first if len(texts) == 1 else (first, self._enough_of(texts[1], record))

    def _into_range(self, item: Item, parts: Parts) -> list[Item]:
        """Cut a text that is outside the range, or read it in windows, or refuse it."""
        windows, details = [item.tokens], item.details
        where = in_words(item.file, details.get("line"))
        if len(item.tokens) > self.longest:
            those = f"Texts of more than {self.longest} tokens"
            if self._shared is None:
                windows, details["truncated"] = [self._cut(parts, where)], True
                self._log.note(f"{those} are cut to that length.")
            else:
                windows = self._windows(item, where, self._shared)
                details["windows"] = len(windows)
                self._log.note(f"{those} are read in windows, and arrays have a row for each.")
        if len(windows[-1]) < self._shortest:
            raise InputError(
                f"{where} has {len(windows[-1])} tokens, and this model cannot be padded "
                f"to the {self._shortest} that its range needs. Build it with a lower minimum."
            )
        return [item._replace(tokens=each) for each in windows]

    def _cut(self, parts: Parts, where: str) -> Any:
        if not self._may_cut:
            wider = ", build with a longer range" * (self.longest != self._processor.longest)
            raise InputError(
                f"{where} has more than the {self.longest} tokens that the model takes. Split it"
                f"{wider}, or add --truncate."
            )
        side = "left" if self._keeps_end else "right"
        cutting = tokenizer_of(self._processor.tokenizer, self.longest, direction=side)
        return cutting.encode(parts) if isinstance(parts, str) else cutting.encode(*parts)

    def _windows(self, item: Item, where: str, shared: int) -> list[Any]:
        """Slide over the last text. A question stands whole in each window."""
        texts = [self._prompt + item.texts[0], *item.texts[1:]]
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
        size = self._surely_enough
        while len(text) > size:
            part = text[-size:] if self._keeps_end else text[:size]
            if len(self._whole.encode(part)) > 2 * self.longest:
                return part
            if size == MAX_SCANNED:
                raise _too_long(in_words(record.file, record.line))
            size = min(4 * size, MAX_SCANNED)
        return text


def _too_long(where: str) -> InputError:
    return InputError(
        f"{where} needs more than {MAX_SCANNED:,} characters to be tokenised, the limit for one "
        "sample. Split it."
    )
