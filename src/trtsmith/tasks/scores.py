"""Scores as probabilities, along the last axis."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from trtsmith.graph.terms import Term

EVIDENCE = "evidence"  # What the names of a reference's further arrays begin with.
_BY_CHANCE = 16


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


def short(score: np.ndarray | np.floating | float) -> float:
    """Drop the digits that FP32 does not have."""
    return float(f"{score:.7g}")


def are_shares(scores: np.ndarray) -> bool:
    """Tell probabilities from logits, of which a few may lie from 0 to 1 by chance."""
    summed = np.allclose(scores.reshape(-1, scores.shape[-1]).sum(1), 1, atol=1e-2)
    whole = np.allclose(scores.reshape(len(scores), -1).sum(1), 1, atol=1e-2)
    telling = summed or whole or len(np.unique(scores)) > _BY_CHANCE
    return bool(scores.min() >= 0 and scores.max() <= 1 and telling)
