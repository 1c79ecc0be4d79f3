"""Raises a limit for the samples that rounding itself moves far."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trtsmith.verification.cases import Call
from trtsmith.verification.compare import Check
from trtsmith.verification.figures import Figures
from trtsmith.verification.limits import ROUNDINGS

Checks = Callable[[Figures], list[Check]]


@dataclass(frozen=True)
class RoundingRoom:
    """The room of one output. The seeded roundings run only for a sample that needs their slack."""

    rounded: Callable[[Call, int], Figures | None]  # What one seed's does, if it can run.
    times: float
    usual: Sequence[Call] = ()  # Every sample has the room of the median among these.
    waives: bool = True  # Whether a limit is lifted where rounding cannot be measured.

    def checks(self, parts: Sequence[Call], found: Sequence[Figures], how: Checks) -> list[Check]:
        """Check the figures that were found in each part of a call."""
        by_part = [self._raised(call, own, how) for call, own in zip(parts, found, strict=True)]
        return [
            Check(
                np.concatenate([each.figures for each in alike]),
                np.concatenate([np.broadcast_to(each.limit, each.figures.shape) for each in alike]),
                alike[0].words,
                any(each.waived for each in alike),
            )
            for alike in zip(*by_part, strict=True)
        ]

    def largest(self, call: Call, seeds: int = ROUNDINGS) -> Figures | None:
        """Return the most that so many roundings do to each sample."""
        found = [figures for seed in range(seeds) if (figures := self.rounded(call, seed))]
        return Figures.merged(found, np.maximum.reduce) if found else None

    def _raised(self, call: Call, own: Figures, how: Checks) -> list[Check]:
        checks, measures, is_measured = how(own), filter(None, self._measures(call)), False
        while any(each.misses for each in checks):
            if not (moved := next(measures, None)):
                lifted = [each._replace(limit=np.inf, waived=True) for each in checks]
                return lifted if self.waives and not is_measured else checks
            is_measured = True
            checks = [
                each._replace(limit=np.fmax(each.limit, self.times * rounded.figures))
                for each, rounded in zip(checks, how(moved), strict=True)
            ]
        return checks

    def _measures(self, call: Call) -> Iterator[Figures | None]:
        """The cheapest come first, as each seed takes a copy of the weights."""
        for seeds in 1, ROUNDINGS:
            yield self._median(seeds)
            yield self.largest(call, seeds)

    def _median(self, seeds: int) -> Figures | None:
        if not (found := [moved for call in self.usual if (moved := self.largest(call, seeds))]):
            return None
        return Figures.merged(found, lambda each: np.median(np.concatenate(each), keepdims=True))
