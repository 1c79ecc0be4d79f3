"""The named things in a text: runs of whole words, each word with the label of its first token."""

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtsmith.formats import processor as stated
from trtsmith.tasks.contract import Answer, Sample, Task
from trtsmith.tasks.scores import probabilities, short

_OUTSIDE = "O"  # The label of a word that is no part of an entity.


class _Word(NamedTuple):
    label: str
    score: float
    side: int  # Which text of a pair it is in.
    start: int
    end: int


class Entities(Task):
    name, metric, has_windows = stated.TOKEN_CLASSES, "top1", True

    def answer(self, sample: Sample) -> Answer | None:
        if not (item := sample.item) or item.tokens is None or sample.logits.ndim != 2:
            return None
        runs: list[list[_Word]] = []
        for word in _words(sample):
            last = runs[-1][-1] if runs else None
            goes_on = last and (_kind(last.label), last.side) == (_kind(word.label), word.side)
            if goes_on and not word.label.startswith("B-"):
                runs[-1].append(word)
            else:
                runs.append([word])
        entities = [
            {
                "word": item.texts[run[0].side][run[0].start : run[-1].end],
                "label": label,
                "score": short(np.mean([word.score for word in run])),
                "start": run[0].start,
                "end": run[-1].end,
                **({"in_second": bool(run[0].side)} if len(item.texts) > 1 else {}),
            }
            for run in runs
            if (label := run[0].label.split("-", 1)[-1]) != _OUTSIDE
        ]
        return {"entities": entities}

    def joined(self, windows: Sequence[Answer]) -> Answer:
        """Of entities that overlap, keep the longest, and of equally long ones the surest."""
        kept: list[Answer] = []
        found = (entity for window in windows for entity in window["entities"])
        for entity in sorted(found, key=lambda each: _place(each, "start")):
            rivals = (
                [kept.pop()] if kept and _place(entity, "start") < _place(kept[-1], "end") else []
            )
            kept.append(max([*rivals, entity], key=lambda e: (e["end"] - e["start"], e["score"])))
        return {"entities": kept}


TASK = Entities()


def _place(entity: Answer, end: str) -> tuple[bool, int]:
    return entity.get("in_second", False), entity[end]


def _kind(label: str) -> str:
    return label[2:] if label.startswith(("B-", "I-")) else label


def _words(sample: Sample) -> Iterator[_Word]:
    """Tell the pieces of a word as transformers does: by their mark, or else by no space."""
    item = sample.item
    assert item is not None
    tokens, chances = item.tokens, probabilities(sample.logits, "softmax")
    (marks_pieces, unknown), word = _vocabulary(sample.processor.tokenizer), None
    sides = (side or 0 for side in tokens.sequence_ids)
    columns = tokens.special_tokens_mask, tokens.ids, tokens.tokens, sides, tokens.offsets, chances
    for is_special, number, token, side, (start, end), scores in zip(*columns, strict=True):
        if is_special:
            continue
        unspaced = start > 0 and " " not in item.texts[side][start - 1 : start + 1]
        is_piece = len(token) != end - start if marks_pieces else unspaced
        if word and word.side == side and is_piece and number != unknown:
            word = word._replace(end=end)
            continue
        if word:
            yield word
        word = _Word(sample.label(int(scores.argmax())), scores.max(), side, start, end)
    if word:
        yield word


@functools.lru_cache(1)
def _vocabulary(tokenizer: str) -> tuple[bool, Any]:
    """Return whether a word's later pieces have a mark, and the number of the unknown token."""
    model = json.loads(tokenizer)["model"]
    unknown = model["unk_id"] if "unk_id" in model else model["vocab"].get(model.get("unk_token"))
    return bool(model.get("continuing_subword_prefix")), unknown
