"""Greedy CTC reading: the characters' `labels` and `scores`, and their `count`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.formats.records import Decoding
from trtsmith.tasks.steps.decoding import scores as scoring
from trtsmith.tasks.steps.placement import Placement

if TYPE_CHECKING:
    from trtsmith.graph.terms import Term


def reference(own: Sequence[np.ndarray], decoding: Decoding, _: Placement | None) -> Arrays:
    best, chosen, second, _next = scoring.best_two(
        scoring.probabilities(own[0], decoding.activation)
    )
    labels, scores = np.zeros(chosen.shape, np.int32), np.zeros(chosen.shape, np.float32)
    count = np.zeros(len(chosen), np.int32)
    for row, steps in enumerate(chosen):
        read = (steps != decoding.blank) & (np.diff(steps, prepend=-1) != 0)
        count[row] = read.sum()
        labels[row, : count[row]], scores[row, : count[row]] = steps[read], best[row, read]
    evidence = np.stack([best, second], -1)
    return {"labels": labels, "scores": scores, "count": count, scoring.EVIDENCE: evidence}


def graph(own: Sequence["Term"], decoding: Decoding, _: Placement | None) -> dict[str, "Term"]:
    chances = scoring.probabilities_in_graph(own[0], decoding.activation)
    best, chosen = scoring.best_in_graph(chances, 2)
    steps = chosen.size(1).count()
    repeats = chosen.equals(chosen.take((steps - 1).at_least(0), 1)) & (steps > 0)
    read = ~(repeats | chosen.equals(decoding.blank))
    ones = read.astype(np.int32)
    so_far, count = ones.op("CumSum", 1), ones.reduce("Sum", 1)
    # What is not read goes behind the rest, so that no two steps share a place.
    places = (so_far - 1).where(read, count.trailing(1) + steps.astype(np.int32) - so_far)

    def packed(values: "Term") -> "Term":
        return values.op("ScatterElements", places, values.where(read, 0), axis=1)

    return {"labels": packed(chosen.astype(np.int32)), "scores": packed(best), "count": count}
