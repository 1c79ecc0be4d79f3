"""What one item asks of the model: a single request, or those for a recording's windows."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trtsmith.core.files import Readable
from trtsmith.errors import InputError
from trtsmith.formats.generation import MOST_CANDIDATES, Generation, Speech
from trtsmith.formats.options.commands import PredictSpec
from trtsmith.runtime.deferred import Card
from trtsmith.runtime.token_loop import Request, Sampling, Written
from trtsmith.tasks.contract import Answer
from trtsmith.tasks.generating import texts
from trtsmith.tasks.generating.transcripts import Transcript, in_chunks, in_turn
from trtsmith.tasks.gpu.clips import Listener
from trtsmith.tasks.steps.delegating import own_processor

# It is sent what was written for its requests, and returns its answer.
Job = Generator[Sequence[Request], Sequence[Written], Answer]

LIMIT = "reached_max_tokens"

_ALWAYS = {
    "max_tokens",
    "temperature",
    "top_k",
    "top_p",
    "seed",
    "skip_damaged",
    "device",
    "plugins",
}
_BY_KIND = {
    "text": {"columns", "truncate", "chat"},
    "audio": {"language", "task", "timestamps", "chunked"},
    "images": set[str](),
}


class Jobs:
    """Checks the options against the model, and makes a job of each item."""

    def __init__(self, own: Generation, spec: PredictSpec, card: Card | None = None) -> None:
        """With a `card`, the spectrograms of short sounds are left to it."""
        given = spec.given().keys() - _ALWAYS - _BY_KIND[own.reads]
        if idle := next((each for each in spec.declared() if each.name in given), None):
            raise InputError(
                f"{idle.flag} has no effect on a bundle that generates from {own.reads}. "
                "Leave it out."
            )
        if (spec.max_tokens or 0) > own.max_tokens:
            raise InputError(
                f"The bundle's cache has room for {own.max_tokens} tokens. Give a smaller "
                "--max-tokens, or build it with a larger one."
            )
        if (spec.top_k or 0) > MOST_CANDIDATES:
            raise InputError(f"--top-k may be {MOST_CANDIDATES} at most. Give a smaller one.")
        self._own, self._spec = own, spec
        self._listener = Listener(card, own.speech) if card and own.speech else None
        self._start = [] if own.start is None else [own.start]
        self._start += _steering(own.speech, spec) if own.speech else ()

    def of(self, content: Any, number: int, where: str) -> Job:
        """`content` is a text, messages, or a file. Its `number` picks its random draws."""
        own, spec, sampling = self._own, self._spec, None
        if spec.temperature:
            random = np.random.default_rng(None if spec.seed is None else [spec.seed, number])
            top_k = spec.top_k or own.top_k or MOST_CANDIDATES
            sampling = Sampling(spec.temperature, top_k, spec.top_p or own.top_p, random)
        request = Request({}, self._start, spec.max_tokens or own.max_tokens, sampling=sampling)
        if own.speech:
            return self._recording(content, own.speech, request)
        if own.image_processor:
            return self._picture(content, request)
        return self._text(content, where, request)

    def _answer(self, written: Written) -> Answer:
        limit = {LIMIT: True} if written.reached_limit else {}
        return {"text": texts.text_of(self._own, written.tokens), **limit}

    def _text(self, text: str | texts.Messages, where: str, request: Request) -> Job:
        own, chat, details = self._own, self._spec.chat, {}
        tokens, room = texts.tokens_of(own, text, chat), own.max_input_tokens or 0
        if len(tokens) > room and self._spec.truncate and isinstance(text, str):
            details = {"truncated": True}
            tokens = texts.tokens_of(own, texts.shortened(own, text, chat), chat)
        if len(tokens) > room:
            cut = ", or add --truncate" if isinstance(text, str) and not details else ""
            raise InputError(
                f"{where} makes {len(tokens)} tokens, and the bundle takes {room}. Build it with "
                f"a larger --max-input-tokens{cut}."
            )
        if not tokens:
            raise InputError(f"{where} makes no tokens, so there is nothing to go on. Remove it.")
        inputs = texts.padded(own, tokens)
        (written,) = yield [replace(request, inputs=inputs, start=request.start or tokens)]
        return details | self._answer(written)

    def _picture(self, file: Readable, request: Request) -> Job:
        pixels = own_processor(self._own.image_processor or {})(picture_in(file))
        (written,) = yield [replace(request, inputs={"pixel_values": pixels})]
        return self._answer(written)

    def _recording(self, file: Readable, speech: Speech, request: Request) -> Job:
        own, request = self._own, replace(request, timed=self._spec.timestamps or speech.timed)
        found: Transcript = yield from (
            in_chunks(file, speech, request, self._listener, own.batch)
            if self._spec.chunked
            else in_turn(file, speech, request, self._listener)
        )
        tokens = [token for each in found.segments for token in each.tokens]
        answer: Answer = {"seconds": round(found.seconds, 3), "text": texts.text_of(own, tokens)}
        if speech.languages:
            answer["language"] = next(n for n, t in speech.languages.items() if t == found.start[1])
        if found.timed:
            answer["segments"] = [
                {
                    "start": each.begin * speech.hop / speech.rate,
                    "end": each.end * speech.hop / speech.rate,
                    "text": texts.text_of(own, each.tokens),
                }
                for each in found.segments
            ]
        return answer | ({LIMIT: True} if found.reached_limit else {})


def picture_in(file: Readable) -> Any:
    from PIL import Image

    from trtsmith.tasks.data import images

    with images.quietly():
        values = images.decode(file, 3)[0]
    if values.dtype != np.uint8:
        raise InputError(f"The model's image processor takes 8 bits. Convert '{file}'.")
    return Image.fromarray(values)


def _steering(speech: Speech, spec: PredictSpec) -> Iterator[int]:
    """Yield the tokens of the language and of the task."""
    if not speech.languages:
        if spec.language or spec.task:
            raise InputError("This model knows one language and task. Drop --language and --task.")
        return
    if spec.language and spec.language.lower() not in speech.languages:
        raise InputError(
            f"The model knows no language {spec.language[:50]!r}. Give a code such as "
            f"{', '.join(sorted(n for n in speech.languages if len(n) < 4))}."
        )
    yield speech.languages[spec.language.lower()] if spec.language else speech.language
    if spec.task or (spec.language and speech.task is None):
        yield speech.tasks[spec.task or "transcribe"]
    elif speech.task is not None:
        yield speech.task
