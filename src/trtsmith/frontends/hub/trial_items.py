"""Chooses the texts, pictures or sounds on which a pretrained model's library is consulted.

They are the user's most unlike ones, and then some of our own.
"""

import contextlib
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from trtsmith.errors import InputError
from trtsmith.formats.options.groups import ModelOptions
from trtsmith.formats.processor import Processor
from trtsmith.frontends.frameworks.libraries.pretrained import TRIAL_TEXTS, Facts, trial_picture
from trtsmith.tasks.contract import stated_task
from trtsmith.tasks.data import audio, images
from trtsmith.tasks.data.finding import find
from trtsmith.tasks.data.lines import Record, records

T = TypeVar("T")

_SIZES = (300, 400), (401, 250), (256, 256), (540, 960), (480, 123), (37, 53)
_MOST_TEXTS, _MOST_FILES = 256, 12  # So many are looked at.
_LONGEST_TEXT, _LONGEST_SOUND = 20_000, 10  # In characters, and in seconds.
_STORY = "Maria Schneider flew from New York to Ulaanbaatar, and met Dr. Okonkwo of UNESCO. "


def trial_items(facts: Facts, spec: ModelOptions) -> list[Any]:
    processor = facts.processor
    if processor.tokenizer:
        return _texts(processor, spec)
    if processor.extractor:
        return _sounds(processor.extractor["sampling_rate"], spec)
    if facts.preparation:
        return _pictures(next(iter(facts.inputs.values())).axes[1].opt, spec)
    return []


def has_only_pairs(spec: ModelOptions) -> bool:
    return {len(each) for each in _given_texts(spec)} == {2}


def _files(spec: ModelOptions, kind: str) -> list[Path]:
    """What is wrong with the data is told where all of it is read."""
    found = list[Path]()
    for path in spec.data if isinstance(spec.data, list | tuple) else [spec.data]:
        with contextlib.suppress(InputError):
            if isinstance(path, str | os.PathLike):
                own = find(Path(path), None if kind == "images" else kind, False)
                found += own.files if own.kind == kind else ()
    return found[:: max(1, len(found) // _MOST_FILES)][:_MOST_FILES]


def _unlike(items: Sequence[T], key: Callable[[T], float]) -> list[T]:
    """Take the least, the greatest and the middle one."""
    ordered = sorted(items, key=key)
    places = dict.fromkeys((0, len(items) - 1, len(items) // 2))
    return [ordered[place] for place in places] if items else []


def _given_texts(spec: ModelOptions) -> list[tuple[str, ...]]:
    found = (each for file in _files(spec, "text") for each in records(file, spec.columns))
    return [each.texts for each in itertools.islice(found, _MOST_TEXTS) if isinstance(each, Record)]


def _texts(processor: Processor, spec: ModelOptions) -> list[Any]:
    task = stated_task(processor)
    count = 2 if processor.takes_pairs or (task and task.takes_pairs) else 1
    given = [
        [text[:_LONGEST_TEXT] for text in texts]
        for texts in _given_texts(spec)
        if len(texts) == count and all(map(str.strip, texts))
    ]
    beyond = min(processor.longest or 0, 512) // 15  # A story has more tokens than that.
    own = [
        [TRIAL_TEXTS[0], text][-count:] for text in (TRIAL_TEXTS[1], _STORY, _STORY * (beyond + 2))
    ]
    chosen = *_unlike(given, lambda texts: sum(map(len, texts))), *own
    return [tuple(texts) if count == 2 else texts[0] for texts in chosen]


def _sounds(rate: int, spec: ModelOptions) -> list[Any]:
    given = []
    for file in _files(spec, "audio"):
        with contextlib.suppress(InputError):
            given.append(audio.decode(file, rate, _LONGEST_SOUND * rate))
    noise = np.random.default_rng(0).uniform(-0.3, 0.3, 2 * rate).astype(np.float32)
    chosen = _unlike([each for each in given if len(each) > rate // 2], len)
    return [(each, rate) for each in [*chosen, noise, noise[: 7 * rate // 10]][:3]]


def _pictures(channels: int, spec: ModelOptions) -> list[Any]:
    mode, given = "L" if channels == 1 else "RGB", list[np.ndarray]()
    for file in _files(spec, "images"):
        with contextlib.suppress(InputError):
            values, white = images.decode(file, 3)
            given = (
                _unlike([*given, values], lambda a: a.shape[0] / a.shape[1])
                if white == 255
                else given
            )
    usual = (each for each in given if max(each.shape[:2]) <= 4 * min(each.shape[:2]))
    chosen = *usual, *(trial_picture(*size) for size in _SIZES)
    return [Image.fromarray(each).convert(mode) for each in chosen]
