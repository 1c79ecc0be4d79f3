"""Between texts and tokens, with the model's tokenizer and its chat template."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.errors import InputError, UnavailableError
from trtsmith.formats.generation import Generation
from trtsmith.tasks.data.text import tokenizer_of

Messages = Sequence[Mapping[str, str]]

_SPACED = " .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"


def text_of(own: Generation, tokens: Sequence[int]) -> str:
    words = [each for each in tokens if not own.speech or each <= own.speech.no_timestamps]
    text = tokenizer_of(own.tokenizer).decode(words, skip_special_tokens=True)
    for spaced in _SPACED if own.tidies_spaces else ():
        text = text.replace(spaced, spaced.strip())
    return text


def tokens_of(own: Generation, text: str | Messages, chat: bool = True) -> list[int]:
    """To a model with a chat template, a text is what the user says."""
    tokenizer = tokenizer_of(own.tokenizer)
    if isinstance(text, str) and not (chat and own.chat_template):
        return tokenizer.encode(text).ids
    messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
    return tokenizer.encode(_rendered(own, messages), add_special_tokens=False).ids


def shortened(own: Generation, text: str, chat: bool = True) -> str:
    """Cut the end off a text until it fits, with all that the model puts around it."""
    while text and (excess := len(tokens_of(own, text, chat)) - (own.max_input_tokens or 0)) > 0:
        offsets = tokenizer_of(own.tokenizer).encode(text, add_special_tokens=False).offsets
        text = text[: min(offsets[-excess][0], len(text) - 1)] if excess < len(offsets) else ""
    return text


def padded(own: Generation, tokens: Sequence[int]) -> Arrays:
    """Make the first part's inputs. A prompt is padded on the left, as its end goes on."""
    room = (own.max_input_tokens or 0) - len(tokens)
    sides = (room, 0) if own.start is None else (0, room)
    return {
        "input_ids": np.pad(np.array(tokens, np.int64), sides, constant_values=own.pad),
        "attention_mask": np.pad(np.ones(len(tokens), np.int64), sides),
    }


def _rendered(own: Generation, messages: Messages) -> str:
    if not own.chat_template:
        raise InputError("This model has no chat template, so it takes no messages. Give a text.")
    try:
        return _template(own.chat_template).render(
            messages=messages, add_generation_prompt=True, **own.special_tokens
        )
    except ImportError as error:
        raise UnavailableError("A chat template needs Jinja: pip install jinja2") from error
    except Exception as error:  # A template may fail in any way.
        raise InputError(
            f"The model's chat template fails: {error}. Change the messages, or add --no-chat."
        ) from error


@functools.lru_cache(4)
def _template(source: str) -> Any:
    """A template comes with the model, so it runs in a sandbox."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = refuse
    sandbox.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return sandbox.from_string(source)
