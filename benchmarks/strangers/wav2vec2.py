"""wav2vec 2.0 with its CTC head, on spoken sentences of their own lengths."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from strangers.speech import RATE, spoken
from strangers.stranger import Arrays, Run, Samples, Stranger, from_hub, sentences, share_equal

_LONGEST = 5 * RATE


def _source(folder: Path) -> Any:
    from transformers import AutoModelForCTC

    return AutoModelForCTC.from_pretrained(folder)


def _samples(_: Path) -> Samples:
    clips = [np.pad(spoken(line), RATE // 4)[:_LONGEST] for line in sentences()]
    batches = [{"input_values": np.float32((c - c.mean()) / c.std())[None]} for c in clips]
    return batches[:16], batches[16:]


def _letters(run: Run, inputs: Arrays, _: Path) -> np.ndarray:
    steps = run(inputs)["logits"][0].argmax(-1).tolist()
    return np.array([str([letter for letter, _ in itertools.groupby(steps) if letter])])


WAV2VEC2 = Stranger(
    fetch=from_hub("facebook/wav2vec2-base-960h", "22aad52d435eb6dbaf354bdad9b0da84ce7d6156"),
    source=_source,
    shapes={"input_values": f"1:1:2,{RATE // 2}:{3 * RATE}:{_LONGEST}"},
    samples=_samples,
    answer=_letters,
    agreement=share_equal,
    wording="same transcript for {:.0%} of clips",
)
