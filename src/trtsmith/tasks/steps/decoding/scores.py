"""Scores as probabilities, along the last axis."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from trtsmith.graph.terms import Term

EVIDENCE = "evidence"  # What the names of a reference's further arrays begin with.


def probabilities(scores: np.ndarray, activation: str) -> np.ndarray:
    scores = scores.astype(np.float32)
    if activation == "softmax":
        odds = np.exp(scores - scores.max(-1, keepdims=True))
        return odds / odds.sum(-1, keepdims=True)
    return np.exp(-np.logaddexp(0, -scores)) if activation == "sigmoid" else scores


def probabilities_in_graph(scores: "Term", activation: str) -> "Term":
    scores = scores.astype(np.float32)
    return scores if activation == "none" else scores.op(activation.title())


def best_two(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the best score and its class, and the next. With one class, that scores -inf."""
    first = scores.argmax(-1)
    rest = scores.copy()
    np.put_along_axis(rest, first[..., None], -np.inf, -1)
    return scores.max(-1), first, rest.max(-1), rest.argmax(-1)


def best_in_graph(scores: "Term", axis: int) -> tuple["Term", "Term"]:
    return scores.reduce("Max", axis), scores.op("ArgMax", axis=axis, keepdims=0)
