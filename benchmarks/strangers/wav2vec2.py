"""wav2vec 2.0 with its CTC head, on spoken sentences of their own lengths."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from strangers.speech import RATE, spoken
from strangers.stranger import (
    Arrays,
    Run,
    Samples,
    Stranger,
    from_hub,
    prose,
    sentences,
    share_equal,
)

_LONGEST = 5 * RATE


def _source(folder: Path) -> Any:
    from transformers import AutoModelForCTC

    return AutoModelForCTC.from_pretrained(folder)


def _clips(lines: list[str]) -> Samples:
    clips = [np.pad(spoken(line), RATE // 4)[:_LONGEST] for line in lines]
    batches = [{"input_values": np.float32((c - c.mean()) / c.std())[None]} for c in clips]
    return batches[: len(lines) // 2], batches[len(lines) // 2 :]


def _letters(run: Run, inputs: Arrays, _: Path) -> np.ndarray:
    steps = run(inputs)["logits"][0].argmax(-1).tolist()
    return np.array([str([letter for letter, _ in itertools.groupby(steps) if letter])])


WAV2VEC2 = Stranger(
    fetch=from_hub("facebook/wav2vec2-base-960h", "22aad52d435eb6dbaf354bdad9b0da84ce7d6156"),
    source=_source,
    shapes={"input_values": f"1:1:2,{RATE // 2}:{3 * RATE}:{_LONGEST}"},
    samples=lambda _: _clips(sentences()),
    answer=_letters,
    agreement=share_equal,
    wording="same transcript for {:.0%} of clips",
)
ON_PROSE = replace(
    WAV2VEC2, samples=lambda _: _clips(prose(64, 70)), listed=False, states_its_task=True
)
