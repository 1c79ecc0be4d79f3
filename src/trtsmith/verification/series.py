"""One figure of each sample in each call, and the sample that is typical of some of them."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from trtsmith.verification.cases import Case
from trtsmith.verification.compare import Difference

LEAST_SAMPLES = 8  # Fewer show no trend.
LEAST_IN_A_GROUP = 4
ERROR, LOGARITHMS, DRIFT = "error", "logarithms' error", "logits' drift"


class Seen(NamedTuple):
    """One figure of one sample in one call."""

    figure: float
    case: int
    row: int
    sample: Hashable
    shapes: tuple


def series(cases: Sequence[Case], found: Sequence[Difference], figure: str) -> Iterator[Seen]:
    for index, (case, difference) in enumerate(zip(cases, found, strict=True)):
        shapes = tuple(case.shapes.values())
        for row, value in enumerate(difference._by_sample.get(figure, ())):
            sample = (case.parts[row], 0) if len(case.parts) > 1 else (case.parts[0], row)
            if not math.isnan(value):
                yield Seen(value, index, row, sample, shapes)


def grouped(seen: Sequence[Seen], key: Callable[[Seen], Hashable]) -> list[list[Seen]]:
    groups: dict[Hashable, list[Seen]] = {}
    for each in seen:
        groups.setdefault(key(each), []).append(each)
    return list(groups.values())


def distinct(seen: Sequence[Seen]) -> list[Seen]:
    """Keep each sample where it first ran, since a large batch repeats a few."""
    return list({each.sample: each for each in reversed(seen)}.values())


def typical(
    seen: Sequence[Seen], least: int, key: Callable[[Seen], float] = lambda each: each.figure
) -> Seen | None:
    """Return the sample one standard error below the median, which few samples do not overstate."""
    ranked = sorted(distinct(seen), key=key)
    count = len(ranked)
    return ranked[int((count - math.sqrt(count)) / 2)] if count >= least else None


def best(seen: Sequence[Seen], least: int) -> Seen | None:
    """Return the sample with the lowest figure, if there are enough."""
    samples = distinct(seen)
    return min(samples, key=lambda each: each.figure) if len(samples) >= least else None
