"""MPNet's encoder, as a search among sentences by the mean of their tokens."""

from pathlib import Path
from typing import Any

import numpy as np

from strangers.dinov2 import same_neighbour
from strangers.stranger import Arrays, Run, Samples, Stranger, from_hub, halves, prose


def _source(folder: Path) -> Any:
    from transformers import AutoModel

    return AutoModel.from_pretrained(folder, add_pooling_layer=False)


def _samples(folder: Path) -> Samples:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    return halves(dict(tokenizer(prose(64, 70), padding=True, return_tensors="np")), 8)


def _embed(run: Run, inputs: Arrays, _: Path) -> np.ndarray:
    return (run(inputs)["last_hidden_state"] * inputs["attention_mask"][..., None]).sum(1)


MPNET = Stranger(
    fetch=from_hub(
        "sentence-transformers/all-mpnet-base-v2", "e8c3b32edf5434bc2275fc9bab85f82640a19130"
    ),
    source=_source,
    shapes=dict.fromkeys(("input_ids", "attention_mask"), "1:4:8,4:32:128"),
    samples=_samples,
    answer=_embed,
    agreement=same_neighbour,
    wording="same nearest neighbour for {:.0%} of sentences",
    listed=False,
)
