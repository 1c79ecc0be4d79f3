"""ALBERT, filling in every fourth token of a sentence."""

from pathlib import Path
from typing import Any

import numpy as np

from strangers.stranger import (
    Arrays,
    Run,
    Samples,
    Stranger,
    from_hub,
    halves,
    only,
    sentences,
    share_equal,
)

_MASK = 4  # The id of [MASK]. The other special tokens have those below it.


def _source(folder: Path) -> Any:
    from transformers import AutoModelForMaskedLM

    return AutoModelForMaskedLM.from_pretrained(folder)


def _samples(folder: Path) -> Samples:
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(folder)(sentences(), padding=True, return_tensors="np")
    ids = tokens["input_ids"]
    hidden = (ids > _MASK) & (np.indices(ids.shape).sum(0) % 4 == 0)
    inputs = {"input_ids": np.where(hidden, _MASK, ids), "attention_mask": tokens["attention_mask"]}
    return halves(inputs, 8)


def _filled_in(run: Run, inputs: Arrays, _: Path) -> np.ndarray:
    return only(run(inputs)).argmax(-1)[inputs["input_ids"] == _MASK]


ALBERT = Stranger(
    fetch=from_hub("albert/albert-base-v2", "8e2f239c5f8a2c0f253781ca60135db913e5c80c"),
    source=_source,
    shapes=dict.fromkeys(("input_ids", "attention_mask"), "1:4:8,4:32:128"),
    samples=_samples,
    answer=_filled_in,
    agreement=share_equal,
    wording="same word in {:.1%} of gaps",
    listed=False,
)
