"""What tasks share to compare one decoded sample with the source's.

Rounding may tip a choice: which of two boxes survives, or which of two classes wins. Such a
difference is excused only where the source's own scores show the tie.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Tally = dict[Hashable, tuple[float, float]]  # By class: how much differs, and out of how much.


class Finding(NamedTuple):
    tally: Tally
    pairs: dict[str, tuple[np.ndarray, np.ndarray]]  # By output, the values that belong together.


def _log_odds(chances: np.ndarray) -> np.ndarray:
    chances = chances.astype(np.float64).clip(1e-30, 1 - 1e-7)
    return np.log(chances / (1 - chances))


def spread(chances: Sequence[np.ndarray]) -> float:
    """Return the deviation of the source's log-odds, which is what its errors are a share of."""
    return float(_log_odds(np.concatenate(chances, axis=None).clip(1e-7)).std()) if chances else 0.0


@dataclass(frozen=True)
class Rounding:
    """How far scores and boxes may move within a tolerance."""

    tolerance: float
    spread: float

    def ends(self, chances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the least and the most that each probability may become."""
        odds = _log_odds(chances)
        reach = np.minimum(self.tolerance * (10 * self.spread + 0.3 * np.abs(odds)), 0.7)
        digits = self.tolerance * (0.1 * np.abs(chances.clip(0)) + 1e-5) + 1e-7
        low, high = (1 / (1 + np.exp(end - odds)) for end in (reach, -reach))
        return np.minimum(low, chances) - digits, np.maximum(high, chances) + digits

    def admits(self, found: np.ndarray, chances: np.ndarray) -> np.ndarray:
        low, high = self.ends(chances)
        return (low <= found) & (found <= high)

    def ties(self, better: np.ndarray, worse: np.ndarray) -> np.ndarray:
        return self.ends(worse)[1] >= self.ends(better)[0]

    def share(self, times: float, most: float) -> float:
        return min(times * self.tolerance, most) + 1e-6


def alike(ours: Any, theirs: Any, slack: float) -> bool:
    """Compare nested answers. A float may be off by `slack`, or by that share of its size."""
    if isinstance(theirs, dict):
        return all(key in ours and alike(ours[key], theirs[key], slack) for key in theirs)
    if isinstance(theirs, list):
        pairs = zip(ours, theirs, strict=False)
        return len(ours) == len(theirs) and all(alike(*pair, slack) for pair in pairs)
    if isinstance(theirs, float | np.ndarray):
        reach = slack * max(1.0, float(np.linalg.norm(theirs)))
        return np.shape(ours) == np.shape(theirs) and bool(np.linalg.norm(ours - theirs) <= reach)
    return bool(ours == theirs)


def overlap(output: np.ndarray, reference: np.ndarray, background: Any = 0) -> Tally:
    """Tally each label: the places where only one side has it, and those of both sides."""
    differs = output != reference

    def counts(*arrays: np.ndarray) -> dict[Any, int]:
        labels, numbers = np.unique(np.concatenate(arrays, axis=None), return_counts=True)
        return dict(zip(labels.tolist(), numbers.tolist(), strict=True))

    misses = counts(output[differs], reference[differs])
    totals = counts(output, reference).items()
    return {label: (misses.get(label, 0), n) for label, n in totals if label != background}


def edits(a: list[int], b: list[int]) -> int:
    steps, other = np.arange(len(b) + 1), np.array(b)
    row = steps
    for label in a:
        row = np.append(row[0] + 1, np.minimum(row[1:] + 1, row[:-1] + (other != label)))
        row = np.minimum.accumulate(row - steps) + steps
    return int(row[-1])
