"""Compares each sample with itself, at other places of the batch and at other batch sizes.

Samples differ much in how far rounding moves them, but one sample is moved about as far wherever
it runs. So this shows a fault that the spread among samples hides.
"""

import statistics
from collections.abc import Callable, Hashable, Iterator, Sequence

from trtsmith.verification.series import LEAST_IN_A_GROUP, Seen, grouped, typical

_AT_A_PLACE, _AT_A_BATCH_SIZE = 3, 5  # Another batch size may have other kernels.


def worse_places(seen: Sequence[Seen], least: float) -> Iterator[tuple[Seen, float]]:
    """For each place where most samples do worse, yield a typical one and its limit."""
    for of_a_shape in grouped(seen, lambda each: each.shapes):
        yield from _worse(of_a_shape, lambda each: each.row, _AT_A_PLACE, least)


def worse_batch_sizes(seen: Sequence[Seen], least: float) -> Iterator[tuple[Seen, float]]:
    """For each batch size where most samples do worse, yield a typical one and its limit."""
    usual = [_middle(runs) for runs in grouped(seen, lambda each: (each.shapes, each.sample))]
    return _worse(usual, lambda each: each.shapes, _AT_A_BATCH_SIZE, least)


def _worse(
    seen: Sequence[Seen], where: Callable[[Seen], Hashable], times: float, least: float
) -> Iterator[tuple[Seen, float]]:
    usual = {r[0].sample: _middle(r).figure for r in grouped(seen, lambda each: each.sample)}
    for members in grouped(seen, where):
        # One sample's figure may be near zero by chance.
        floor = max(least, times * statistics.median(usual[each.sample] for each in members))
        limits = {each: max(floor, times * usual[each.sample]) for each in members}
        excesses = {each: each.figure / limit for each, limit in limits.items()}
        if (found := typical(members, LEAST_IN_A_GROUP, excesses.__getitem__)) and excesses[
            found
        ] > 1:
            yield found, limits[found]


def _middle(runs: Sequence[Seen]) -> Seen:
    """Return the median run, and of two the better."""
    return sorted(runs, key=lambda each: each.figure)[(len(runs) - 1) // 2]
