"""The smallest Pythia and SmolLM2, on padded sentences."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from strangers.gpt2 import DISTILGPT2
from strangers.stranger import Samples, from_hub, halves, prose


def _source(folder: Path) -> Any:
    return DISTILGPT2.source(folder).float()


def _samples(folder: Path) -> Samples:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.eos_token
    return halves(dict(tokenizer(prose(64, 70), padding=True, return_tensors="np")), 8)


PYTHIA = replace(
    DISTILGPT2,
    fetch=from_hub("EleutherAI/pythia-70m", "a39f36b100fe8a5377810d56c3f4789b9c53ac42"),
    source=_source,
    samples=_samples,
    listed=False,
    states_its_task=True,
)
SMOLLM2 = replace(
    PYTHIA,
    fetch=from_hub(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"
    ),
)
