"""DistilGPT2, on padded sentences."""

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
    sentences,
    share_equal,
)


def _source(folder: Path) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, use_cache=False)


def _samples(folder: Path) -> Samples:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.eos_token
    return halves(dict(tokenizer(sentences(), padding=True, return_tensors="np")), 8)


def _next_tokens(run: Run, inputs: Arrays, _: Path) -> np.ndarray:
    return run(inputs)["logits"].argmax(-1)[inputs["attention_mask"] == 1]


DISTILGPT2 = Stranger(
    fetch=from_hub("distilbert/distilgpt2", "2290a62682d06624634c1f46a6ad5be0f47f38aa"),
    source=_source,
    shapes=dict.fromkeys(("input_ids", "attention_mask"), "1:4:8,4:32:128"),
    samples=_samples,
    answer=_next_tokens,
    agreement=share_equal,
    wording="same next token at {:.1%} of places",
)
