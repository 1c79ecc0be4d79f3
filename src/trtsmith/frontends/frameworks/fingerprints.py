"""Recognising a tensor by its values alone, since exporters keep neither names nor layouts."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

_POINTS = 257


class Fingerprint(NamedTuple):
    size: int
    profile: np.ndarray  # The means of equal slices of the sorted values.

    @classmethod
    def of(cls, array: np.ndarray) -> "Fingerprint":
        ordered = np.sort(np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0), axis=None)
        starts = np.unique(np.linspace(0, ordered.size, _POINTS, endpoint=False).astype(int))
        sums = np.add.reduceat(ordered, starts, dtype=np.float64)
        return cls(ordered.size, sums / np.diff(starts, append=ordered.size))

    def matches(self, other: "Fingerprint", tolerance: float) -> bool:
        return self.size == other.size and bool(
            np.linalg.norm(self.profile - other.profile) <= tolerance * np.linalg.norm(self.profile)
        )


def fingerprints(arrays: Iterable[np.ndarray]) -> list[Fingerprint]:
    """Take those of float tensors. Others are sizes and indices, which exporters fold away."""
    return [Fingerprint.of(a) for a in arrays if a.dtype.kind == "f" and a.size]


class Step(NamedTuple):
    """One run of one layer."""

    name: str
    kind: str
    takes: list[Fingerprint]
    gives: list[Fingerprint]
