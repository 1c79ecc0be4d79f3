"""Tries whether a model's mask really hides its padding."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.formats.processor import MASK
from trtsmith.frontends.frameworks.adapter import require
from trtsmith.frontends.frameworks.libraries.pretrained import TRIAL_TEXTS, Facts

_SAME = 1e-3  # The relative difference that padding may make, by rounding alone.


def with_proven_padding(facts: Facts, run: Callable[[Arrays], Sequence[np.ndarray]]) -> Facts:
    """Allow padding only if the results stay the same.

    Where the length is fixed, they must stay the same with another filler.
    """
    processor = facts.processor
    if not (processor.pads and MASK in facts.inputs):
        return facts
    lead = next(iter(facts.inputs))
    batch, length = facts.inputs[lead].axes[:2]
    if processor.tokenizer:
        values, filler = _tokens(processor.tokenizer), processor.pad_id
    else:
        values, filler = np.sin(np.arange(length.min)), 0
    values = values[: max(length.max - 1, 1)]

    def padded(size: int, filler: int) -> Sequence[np.ndarray]:
        def row(name: str) -> np.ndarray:
            own = values if name == lead else np.full_like(values, name == MASK)
            return np.pad(own, (0, size - len(own)), constant_values=filler * (name == lead))

        inputs = facts.inputs.items()
        return run({n: np.tile(row(n), (batch.min, 1)).astype(each.dtype) for n, each in inputs})

    shortest, longer = (
        max(len(values), length.min),
        min(max(2 * len(values), length.min), length.max),
    )
    results = padded(shortest, values[-1]), padded(longer, filler)
    for a, b in zip(*results, strict=True):
        has_tokens = a.ndim > 2 or a.shape[1:] == (shortest,)
        a = a[:, : len(values)] if has_tokens and shortest > len(values) else a
        if not np.linalg.norm(a - b[tuple(map(slice, a.shape))]) <= _SAME * np.linalg.norm(a):
            return without_padding(facts, "Padding changes this model's results")
    return facts


def _tokens(stored: str) -> np.ndarray:
    """Make a short text of words that the tokenizer knows, whatever its language."""
    tokenizer = require("tokenizers").Tokenizer.from_str(stored)
    tokens, special = tokenizer.encode(TRIAL_TEXTS[1]), tokenizer.get_added_tokens_decoder()
    words = [each for each in range(tokenizer.get_vocab_size(False)) if each not in special]
    drawn = np.random.default_rng(0).choice(words[len(words) // 2 :] or [0], len(tokens))
    return np.where(tokens.special_tokens_mask, tokens.ids, drawn)


def without_padding(facts: Facts, why: str) -> Facts:
    note = f"{why}, so each sample keeps its own length."
    return replace(
        facts, processor=replace(facts.processor, pads=False), notes=(*facts.notes, note)
    )
