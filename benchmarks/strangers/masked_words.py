"""ALBERT and ModernBERT, filling in every fourth token of a sentence."""

from collections.abc import Callable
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
    prose,
    sentences,
    share_equal,
)


def _source(folder: Path) -> Any:
    from transformers import AutoModelForMaskedLM

    return AutoModelForMaskedLM.from_pretrained(folder)


def _filling_in(
    fetch: Callable[[Path], None], mask: int, texts: Callable[[], list[str]]
) -> Stranger:
    """`mask` is the id of [MASK]."""

    def samples(folder: Path) -> Samples:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokens = tokenizer(texts(), padding=True, return_tensors="np")
        ids = tokens["input_ids"]
        hidden = ~np.isin(ids, tokenizer.all_special_ids) & (np.indices(ids.shape).sum(0) % 4 == 0)
        masked = np.where(hidden, mask, ids)
        return halves({"input_ids": masked, "attention_mask": tokens["attention_mask"]}, 8)

    def filled_in(run: Run, inputs: Arrays, _: Path) -> np.ndarray:
        return only(run(inputs)).argmax(-1)[inputs["input_ids"] == mask]

    return Stranger(
        fetch=fetch,
        source=_source,
        shapes=dict.fromkeys(("input_ids", "attention_mask"), "1:4:8,4:32:128"),
        samples=samples,
        answer=filled_in,
        agreement=share_equal,
        wording="same word in {:.1%} of gaps",
        listed=False,
    )


ALBERT = _filling_in(
    from_hub("albert/albert-base-v2", "8e2f239c5f8a2c0f253781ca60135db913e5c80c"), 4, sentences
)
MODERNBERT = _filling_in(
    from_hub("answerdotai/ModernBERT-base", "8949b909ec900327062f0ebf497f51aef5e6f0c8"),
    50284,
    lambda: prose(64, 70),
)
