"""Judges maps and sequences of probabilities over many samples.

One sample must be allowed much, as rounding gives a spike wherever the source wavers. A fault moves
most samples, or all that share a shape or a place in the batch, and so shows well below that limit.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trtsmith.verification.cases import EXTRAS, Case, Hold
from trtsmith.verification.compare import Difference

LEAST_SAMPLES = 8  # Fewer show no trend.
LEAST_IN_A_GROUP = 4
ERROR, LOGARITHMS, DRIFT = "error", "logarithms' error", "logits' drift"
_STANDS_OUT = 5


class _Seen(NamedTuple):
    """One figure of one sample in one call."""

    figure: float
    case: int
    row: int
    sample: Hashable


def held(difference: Difference, hold: Hold) -> Difference:
    """Judge one sample by the limit of a trend that it stands for."""
    figures = difference._by_sample.get(hold.figure, ())
    if hold.row >= len(figures) or not difference.passed or math.isnan(figures[hold.row]):
        return difference
    excess = figures[hold.row] / hold.limit
    if excess <= 1:
        return replace(difference, excess=max(difference.excess, excess))
    words = f"{hold.among}, the {hold.figure} is {figures[hold.row]:.2e} or more"
    fault = f"{words} (it may be {hold.limit:.2g})"
    return replace(
        difference, passed=False, fault=fault, sample=hold.row, excess=excess, _hold=hold
    )


def holding(case: Case, found: Sequence[Difference]) -> Case:
    """Return the case, such that a trend that it missed for is judged in it alone too."""
    holds = [each._hold for each in found if each._hold]
    return replace(case, holds=holds) if holds else case


def with_trends(
    cases: Sequence[Case], found: Sequence[Difference], most: float, least_drift: float
) -> list[Difference]:
    """Return one output's differences. A trend fails the case of a sample that is typical of it.

    Most samples may have the error `most`. A group's drift is no fault below `least_drift`.
    """
    judged = list(found)
    for index, hold in (*_of_most(cases, found, most), *_of_groups(cases, found, least_drift)):
        judged[index] = held(judged[index], hold)
    return judged


def _of_most(
    cases: Sequence[Case], found: Sequence[Difference], limit: float
) -> Iterator[tuple[int, Hold]]:
    for figure in (ERROR, LOGARITHMS):
        seen = [s for s in _figures(cases, found, figure) if cases[s.case].label not in EXTRAS]
        if (typical := _typical(seen, LEAST_SAMPLES)) and typical.figure > limit:
            yield typical.case, Hold(found[0].name, figure, typical.row, limit, "in most samples")


def _of_groups(
    cases: Sequence[Case], found: Sequence[Difference], least: float
) -> Iterator[tuple[int, Hold]]:
    """Find the shapes, and the places in a shape's batch, whose logits drift more than the rest."""
    seen, groups = list(_figures(cases, found, DRIFT)), dict[tuple, list[_Seen]]()
    shapes = [tuple(case.shapes.values()) for case in cases]
    for each in seen:
        for row in (None, each.row):
            groups.setdefault((shapes[each.case], row), []).append(each)
    if len(distinct := _distinct(seen)) < LEAST_SAMPLES:
        return
    limit = max(least, _STANDS_OUT * float(np.median([each.figure for each in distinct])))
    for (_, row), members in groups.items():
        if (typical := _typical(members, LEAST_IN_A_GROUP)) and typical.figure > limit:
            where = "this shape" if row is None else f"place {row} of this batch"
            among = f"in most samples at {where}, and not elsewhere"
            yield typical.case, Hold(found[0].name, DRIFT, typical.row, limit, among)


def _figures(cases: Sequence[Case], found: Sequence[Difference], figure: str) -> Iterator[_Seen]:
    for index, (case, difference) in enumerate(zip(cases, found, strict=True)):
        for row, value in enumerate(difference._by_sample.get(figure, ())):
            sample = (case.parts[row], 0) if len(case.parts) > 1 else (case.parts[0], row)
            if not math.isnan(value):
                yield _Seen(value, index, row, sample)


def _distinct(seen: Sequence[_Seen]) -> list[_Seen]:
    """Keep each sample where it first ran, since a large batch repeats a few."""
    return list({each.sample: each for each in reversed(seen)}.values())


def _typical(seen: Sequence[_Seen], least: int) -> _Seen | None:
    """Return the sample one standard error below the median, which few samples do not overstate."""
    ranked = sorted(_distinct(seen), key=lambda each: each.figure)
    count = len(ranked)
    return ranked[int((count - math.sqrt(count)) / 2)] if count >= least else None
