"""Judges probabilities over many samples.

One sample must be allowed much, as rounding gives a spike wherever the source wavers. A fault moves
most samples, or all that share a shape or a place in the batch, and so shows well below that limit.
"""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from trtsmith.verification import repeats
from trtsmith.verification.cases import EXTRAS, TURNS, Case, TrendLimit
from trtsmith.verification.compare import Difference
from trtsmith.verification.series import (
    DRIFT,
    LEAST_IN_A_GROUP,
    LEAST_SAMPLES,
    Seen,
    best,
    distinct,
    grouped,
    series,
    typical,
)

_STANDS_OUT = 5

_Miss = tuple[Seen, float, str]  # A typical sample, its limit, and those that it stands for.


class Limits(NamedTuple):
    """What one output is held to. Below the last three, no group of samples is at fault."""

    of_most: Mapping[str, float]  # By figure.
    figure: str  # That by which groups are compared.
    against_other_samples: float
    against_other_places: float
    against_other_batch_sizes: float


def held(difference: Difference, hold: TrendLimit) -> Difference:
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
    cases: Sequence[Case], found: Sequence[Difference], limits: Limits
) -> list[Difference]:
    """Return one output's differences. A trend fails the case of a sample that is typical of it."""
    judged = list(found)

    def hold(figure: str, misses: Iterator[_Miss]) -> None:
        for each, limit, among in misses:
            missed = TrendLimit(found[0].name, figure, each.row, limit, among)
            judged[each.case] = held(judged[each.case], missed)

    for figure, limit in limits.of_most.items():
        seen = [s for s in series(cases, found, figure) if cases[s.case].label not in EXTRAS]
        hold(figure, _of_most(seen, limit))
    seen = list(series(cases, found, limits.figure))
    in_turn = [each for each in seen if cases[each.case].label == TURNS]
    if len(samples := distinct(seen)) >= LEAST_SAMPLES:
        usual = statistics.median(each.figure for each in samples)
        limit = max(limits.against_other_samples, _STANDS_OUT * usual)
        if limits.figure == DRIFT:
            hold(DRIFT, _of_groups(seen, limit, typical))
        else:  # Errors differ more: most of a few samples may be hard ones, but hardly all.
            hold(limits.figure, _of_groups(in_turn, limit, best))
    hold(limits.figure, _of_repeats(in_turn, limits))
    return judged


def _of_most(seen: Sequence[Seen], limit: float) -> Iterator[_Miss]:
    if (found := typical(seen, LEAST_SAMPLES)) and found.figure > limit:
        yield found, limit, "in most samples"


def _of_groups(
    seen: Sequence[Seen], limit: float, pick: Callable[[Sequence[Seen], int], Seen | None]
) -> Iterator[_Miss]:
    """Find the shapes, and the places in a shape's batch, whose samples do worse than the rest."""
    for of_a_shape in grouped(seen, lambda each: each.shapes):
        places = grouped(of_a_shape, lambda each: each.row)
        groups = {"this shape": of_a_shape} | {f"place {p[0].row} of this batch": p for p in places}
        for where, members in groups.items():
            if (found := pick(members, LEAST_IN_A_GROUP)) and found.figure > limit:
                yield found, limit, f"in most samples at {where}, and not elsewhere"


def _of_repeats(seen: Sequence[Seen], limits: Limits) -> Iterator[_Miss]:
    among = "in most samples at {}, and not in the same ones elsewhere"
    for found, limit in repeats.worse_places(seen, limits.against_other_places):
        yield found, limit, among.format(f"place {found.row} of this batch")
    for found, limit in repeats.worse_batch_sizes(seen, limits.against_other_batch_sizes):
        yield found, limit, among.format("this batch size")
