"""wav2vec 2.0 with its CTC head, on spoken sentences of their own lengths."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from strangers.speech import RATE, spoken
from strangers.stranger import (
    Samples,
    Stranger,
    from_hub,
    halved,
    prose,
    sentences,
    share_equal,
    transcript,
)

_LONGEST = 5 * RATE


def _source(folder: Path) -> Any:
    from transformers import AutoModelForCTC

    return AutoModelForCTC.from_pretrained(folder)


def _clips(lines: list[str]) -> Samples:
    clips = [np.pad(spoken(line), RATE // 4)[:_LONGEST] for line in lines]
    return halved([{"input_values": np.float32((c - c.mean()) / c.std())[None]} for c in clips])


WAV2VEC2 = Stranger(
    fetch=from_hub("facebook/wav2vec2-base-960h", "22aad52d435eb6dbaf354bdad9b0da84ce7d6156"),
    source=_source,
    shapes={"input_values": f"1:1:2,{RATE // 2}:{3 * RATE}:{_LONGEST}"},
    samples=lambda _: _clips(sentences()),
    answer=lambda run, inputs, _: transcript(run(inputs)["logits"][0]),
    agreement=share_equal,
    wording="same transcript for {:.0%} of clips",
)
ON_PROSE = replace(
    WAV2VEC2, samples=lambda _: _clips(prose(64, 70)), listed=False, states_its_task=True
)
