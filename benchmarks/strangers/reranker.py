"""A MiniLM cross-encoder, picking for each sentence the most related of eight others."""

from pathlib import Path
from typing import Any

from strangers.stranger import Samples, Stranger, from_hub, halves, only, sentences, share_equal

_CHOICES = 8


def _source(folder: Path) -> Any:
    from transformers import AutoModelForSequenceClassification

    return AutoModelForSequenceClassification.from_pretrained(folder)


def _samples(folder: Path) -> Samples:
    from transformers import AutoTokenizer

    lines = sentences()
    queries = [line for line in lines for _ in range(_CHOICES)]
    texts = [
        lines[(n + step + 1) % len(lines)] for n in range(len(lines)) for step in range(_CHOICES)
    ]
    tokens = AutoTokenizer.from_pretrained(folder)(
        queries, texts, padding=True, return_tensors="np"
    )
    return halves(dict(tokens), _CHOICES)


RERANKER = Stranger(
    fetch=from_hub(
        "cross-encoder/ms-marco-MiniLM-L6-v2", "233902d25c440f23af6f7d6e94d2946bac0bee0a"
    ),
    source=_source,
    shapes=dict.fromkeys(("input_ids", "token_type_ids", "attention_mask"), "1:4:8,4:32:128"),
    samples=_samples,
    answer=lambda run, inputs, _: only(run(inputs)).argmax(0),
    agreement=share_equal,
    wording="same best text for {:.0%} of sentences",
    listed=False,
)
