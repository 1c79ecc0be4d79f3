"""Reads a pretrained model's outputs as its library's pipeline does: labels, a span, or text."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trtsmith.formats import processor as tasks
from trtsmith.formats.processor import Processor
from trtsmith.tasks.data.lengths import Item
from trtsmith.tasks.data.text import tokenizer_of

Row = Mapping[str, np.ndarray]  # One sample's outputs.
Answer = dict[str, Any]

_BEST = 5
_LONGEST_ANSWER = 15  # Tokens, as in transformers' pipeline.
_OUTSIDE = "O"  # The label of a token that is no part of an entity.


class Task:
    """Gives one sample's answer. What cannot be read as one stays as the model gave it."""

    def __init__(self, processor: Processor) -> None:
        self._processor = processor
        spells = processor.task == tasks.NEXT_TOKEN and processor.tokenizer
        self._tokenizer = tokenizer_of(processor) if spells else None

    def __call__(self, row: Row, item: Item | None, padded: int) -> Answer:
        """`item` is the sample's text or sound, which was `padded` to this length."""
        task, first = self._processor.task, next(iter(row.values()))
        first = row.get("logits", first).astype(np.float32)
        if task == tasks.CLASSES and first.ndim == 1:
            return self._classes(first)
        if task == tasks.EMBEDDING:
            return {"embedding": first}
        if task == tasks.TRANSCRIPT and first.ndim == 2:
            return self._transcript(first, item)
        if item is None or item.tokens is None:
            return dict(row)
        # Only an output with an axis of tokens has the padded length there.
        row = {
            n: a[: item.length] if a.ndim > 1 and len(a) == padded else a for n, a in row.items()
        }
        if task == tasks.SPAN and {"start_logits", "end_logits"} <= row.keys():
            return _span(row["start_logits"], row["end_logits"], item)
        if task == tasks.TOKEN_CLASSES and "logits" in row:
            return {"entities": self._entities(row["logits"], item)}
        if self._tokenizer and "logits" in row:
            return self._next_token(row["logits"][-1])
        return row

    def _label(self, index: int) -> str:
        labels = self._processor.labels
        return labels[index] if index < len(labels) else str(index)

    def _classes(self, logits: np.ndarray) -> Answer:
        scores = _ACTIVATIONS[self._processor.activation](logits)
        best = np.argsort(-logits, kind="stable")[:_BEST]
        ranked: dict[str, float] = {}
        for index in best:
            ranked.setdefault(self._label(index), _short(scores[index]))
        return {"label": self._label(best[0]), "score": _short(scores[best[0]]), "scores": ranked}

    def _entities(self, logits: np.ndarray, item: Item) -> list[Answer]:
        tokens, texts, entities = item.tokens, _texts(item), []
        for scores, side, (start, end) in zip(
            _softmax(logits), tokens.sequence_ids, tokens.offsets, strict=True
        ):
            if side is not None and (label := self._label(int(scores.argmax()))) != _OUTSIDE:
                found = {"word": texts[side][start:end], "label": label}
                entities.append(found | {"score": _short(scores.max()), "start": start, "end": end})
        return entities

    def _next_token(self, logits: np.ndarray) -> Answer:
        assert self._tokenizer is not None
        best = int(logits.argmax())
        text = self._tokenizer.decode([best], skip_special_tokens=False)
        return {"next_token": text, "token_id": best, "score": _short(_softmax(logits)[best])}

    def _transcript(self, logits: np.ndarray, item: Item | None) -> Answer:
        processor = self._processor
        if item and processor.pads:
            logits = logits[: (item.length - processor.window) // processor.stride + 1]
        steps = (step for step, _ in itertools.groupby(logits.argmax(-1).tolist()))
        return {"text": "".join(self._label(s) for s in steps if s != processor.pad_id).strip()}


def _texts(item: Item) -> list[str]:
    return [value for value in item.details.values() if isinstance(value, str)]


def _span(starts: np.ndarray, ends: np.ndarray, item: Item) -> Answer:
    """Find the likeliest stretch of the context, and widen it to whole words."""
    tokens = item.tokens
    if not (context := [index for index, side in enumerate(tokens.sequence_ids) if side == 1]):
        return {"answer": "", "score": 0.0, "start": 0, "end": 0}
    # The first token stands for no answer. It takes its share, but is never chosen.
    odds = [_softmax(logits[[0, *context]])[1:] for logits in (starts, ends)]
    scores = np.tril(np.triu(np.outer(*odds)), _LONGEST_ANSWER - 1)
    first, last = (context[index] for index in np.unravel_index(scores.argmax(), scores.shape))
    start = tokens.word_to_chars(tokens.word_ids[first], 1)[0]
    end = tokens.word_to_chars(tokens.word_ids[last], 1)[1]
    answer = _texts(item)[1][start:end]
    return {"answer": answer, "score": _short(scores.max()), "start": start, "end": end}


def _softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits.astype(np.float32) - logits.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def _short(score: np.ndarray) -> float:
    """Drop the digits that FP32 does not have."""
    return float(f"{score:.7g}")


_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "softmax": _softmax,
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "none": lambda logits: logits,
}
