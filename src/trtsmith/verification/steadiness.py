"""Holds a repeated sample to itself: at its other places, and in a batch of another size."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from trtsmith.core.arrays import Arrays, is_float
from trtsmith.verification.cases import Call, Case
from trtsmith.verification.compare import Check
from trtsmith.verification.figures import Figures
from trtsmith.verification.kinds import LABELS
from trtsmith.verification.limits import FAITHFUL, STEADY
from trtsmith.verification.output_facts import OutputFacts
from trtsmith.verification.rounding_room import Checks, RoundingRoom


class Apart(NamedTuple):
    """What the result gave for a case's first sample, in a batch of another size."""

    batch: int
    outputs: Arrays  # But for those of a wrong shape, which the case of that size reports.
    on_a_gpu: bool  # There other sizes get other kernels, whose sums differ.


@dataclass(frozen=True)
class Steadiness:
    """Of one output in one case."""

    name: str
    case: Case
    found: Sequence[np.ndarray]  # One for each part of the case.
    tolerance: float
    measure: Callable[[str, np.ndarray, Call], Figures]
    rounding: Callable[[str, float], RoundingRoom]

    def between_places(self) -> list[Check]:
        """Hold each part to the first run of that same part in the call."""
        firsts, same = dict[Call, np.ndarray](), dict[Call, Figures]()

        def from_the_first(call: Call, output: np.ndarray) -> Figures:
            if not np.array_equal(first := firsts.setdefault(call, output), output):
                return self._moved(output, first, call)
            if call not in same:
                same[call] = self._moved(output, first, call)
            return same[call]

        moved = list(map(from_the_first, self.case.parts, self.found))
        checks = _within(self.tolerance / STEADY, "at an earlier place")
        return self.rounding(self.name, 1).checks(self.case.parts, moved, checks)

    def between_sizes(self, apart: Apart, facts: OutputFacts) -> Iterator[Check]:
        name, (sample, *others) = self.name, self.case.parts
        if facts.kind == LABELS or not is_float(self.found[0].dtype):
            return  # A label may tip. Only its own rules can tell.
        if (there := apart.outputs.get(name)) is None:
            return
        moved = [self._moved(self.found[0], there, sample)]
        # Each of the two runs has a rounding of its own.
        share, times = (2, 2 * FAITHFUL) if apart.on_a_gpu else (STEADY, 2)
        checks = _within(self.tolerance / share, f"in a batch of {apart.batch}")
        for each in self.rounding(name, times).checks([sample], moved, checks):
            rest = 0, len(others)  # The other places were held to the first.
            yield each._replace(
                figures=np.pad(each.figures, rest), limit=np.pad(each.limit, rest, "edge")
            )

    def _moved(self, output: np.ndarray, other: np.ndarray, call: Call) -> Figures:
        return self.measure(self.name, output, replace(call, outputs={self.name: other}))


def _within(least: float, where: str) -> Checks:
    words = f"it is {{:.2e}} off the same sample {where} (the limit is {{:.2e}})"
    return lambda each: [Check(f, least, words) for f in (each.errors, each.log_errors)]
