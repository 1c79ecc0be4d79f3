"""T5's encoder, in translating sentences to German."""

import functools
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


def _source(folder: Path) -> Any:
    from transformers import T5EncoderModel

    return T5EncoderModel.from_pretrained(folder)


@functools.cache
def _whole(folder: Path) -> Any:
    from transformers import T5ForConditionalGeneration

    return T5ForConditionalGeneration.from_pretrained(folder)


def _samples(folder: Path) -> Samples:
    from transformers import AutoTokenizer

    texts = [f"translate English to German: {line}" for line in sentences()]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return halves(dict(tokenizer(texts, padding=True, return_tensors="np")), 16)


def _translate(run: Run, inputs: Arrays, folder: Path) -> np.ndarray:
    """Let the original decoder read what `run` encodes."""
    import torch
    from transformers.modeling_outputs import BaseModelOutput

    tokens = _whole(folder).generate(
        encoder_outputs=BaseModelOutput(torch.tensor(only(run(inputs)))),
        attention_mask=torch.tensor(inputs["attention_mask"]),
        max_new_tokens=24,
    )
    return np.array([str([token for token in row if token]) for row in tokens.tolist()])


ENCODER = Stranger(
    fetch=from_hub("google-t5/t5-small", "df1b051c49625cf57a3d0d8d3863ed4d13564fe4"),
    source=_source,
    shapes=dict.fromkeys(("input_ids", "attention_mask"), "1:8:16,4:32:128"),
    samples=_samples,
    answer=_translate,
    agreement=share_equal,
    wording="same translation for {:.0%} of sentences",
    listed=False,
)
