"""Chooses the items on which a bundle that generates is built and judged."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trtsmith.core.files import InMemory
from trtsmith.errors import InputError
from trtsmith.formats.generation import Generation
from trtsmith.formats.options.commands import PredictSpec
from trtsmith.formats.options.groups import Judging
from trtsmith.frontends.frameworks.libraries.pretrained import TRIAL_TEXTS, trial_picture
from trtsmith.runtime.token_loop import TokenLoop
from trtsmith.tasks.data import audio
from trtsmith.tasks.generating import texts
from trtsmith.tasks.generating.items import Item, as_items, items_in
from trtsmith.tasks.generating.jobs import Jobs, picture_in
from trtsmith.tasks.gpu.clips import Listener
from trtsmith.verification.generated import Trial

_USUAL_SAMPLES = 8  # Each is hundreds of steps.


def trials_of(own: Generation, spec: Judging) -> list[Trial]:
    """Take some of the user's items. A text that fills the input is always among them."""
    given = [] if spec.data is None else _drawn(own, spec)
    made = _made_up(own)[: None if not given else int(own.reads == "text")]
    ours = list(items_in(made, own.reads, ()))
    return [
        *(t for item in given for t in _trials(own, item, item.where.replace("Line", "line", 1))),
        *(t for item in ours for t in _trials(own, item, None)),
    ]


def as_run(trials: Sequence[Trial], loop: TokenLoop) -> Sequence[Trial]:
    """Have an engine's GPU make their spectrograms, as it does for `predict`."""
    if not ((speech := loop.generation.speech) and (card := loop.card)):
        return trials
    listener, name = Listener(card, speech), loop.first.inputs[0].name
    heard = (replace(each.request, inputs={name: listener.clip(each.item)}) for each in trials)
    return [each._replace(request=request) for each, request in zip(trials, heard, strict=True)]


def _drawn(own: Generation, spec: Judging) -> list[Item]:
    """Draw evenly from all of the data, in bounded memory, and the same each time."""
    most, drawn, chance = spec.max_samples or _USUAL_SAMPLES, list[Item](), random.Random(0)
    for count, item in enumerate(items_in(as_items(spec.data), own.reads, spec.columns)):
        if isinstance(item.content, InputError):
            raise item.content
        if count < most:
            drawn.append(item)
        elif (place := chance.randint(0, count)) < most:
            drawn[place] = item
    if not drawn:
        raise InputError("The data holds no samples. Give at least one.")
    return drawn


def _made_up(own: Generation) -> list[Any]:
    if own.speech:
        times = np.arange(own.speech.frames * own.speech.hop // 2) / own.speech.rate
        hiss = np.random.default_rng(0).normal(0, 0.01, len(times))
        return [(0.3 * np.sin(900 * times + 40 * np.sin(5 * times)) + hiss, own.speech.rate)]
    if own.image_processor:
        return [trial_picture()]
    return [" ".join(TRIAL_TEXTS * (own.max_input_tokens or 1)), *TRIAL_TEXTS]


def _trials(own: Generation, item: Item, label: str | None) -> Iterator[Trial]:
    """Of a recording, the first window is tried with timestamps and without."""
    content, ways = item.content, [PredictSpec()]
    if speech := own.speech:
        for_source: Any = audio.decode(content, speech.rate, speech.frames * speech.hop)
        content = InMemory(0, (for_source, speech.rate))
        ways += [] if speech.timed else [PredictSpec(timestamps=True)]
    elif own.image_processor:
        for_source = picture_in(content)
    elif isinstance(content, str):
        for_source = content = texts.shortened(own, content)
    else:
        raise InputError(f"{item.where} holds messages. Give the build plain texts.")
    for way in ways:
        with contextlib.closing(Jobs(own, way).of(content, 0, label or "A trial text")) as job:
            yield Trial(label or "a made-up sample", for_source, next(job)[0], label is not None)
