"""Lets the answers of a model's stated task excuse a miss of the default tolerance."""

import itertools
from collections.abc import Sequence

import numpy as np

from trtsmith.verification.cases import EXTRAS, SAMPLES, Case
from trtsmith.verification.compare import Difference
from trtsmith.verification.counting import Counted


def excused(
    cases: Sequence[Case], found: Sequence[Difference], count: Counted
) -> Sequence[Difference]:
    """Judge one output's calls by their answers, if that mends a miss and enough hold."""
    excuses = [each._excuse for each in found if each._excuse]
    if len(excuses) < len(found) or all(each.passed for each in found):
        return found
    if not count.shows_enough or _is_worse_at_some_shape(cases, found):
        return found
    mended = list(itertools.takewhile(lambda each: each.passed, (e() for e in excuses)))
    return mended if len(mended) == len(found) else found


def _is_worse_at_some_shape(cases: Sequence[Case], found: Sequence[Difference]) -> bool:
    """Few samples run at each point of the range, so the answers say little of a fault there."""
    pairs = [(c, each) for c, each in zip(cases, found, strict=True) if c.label not in EXTRAS]

    def is_worse(case: Case, own: Difference) -> bool:
        elsewhere = [each.error for other, each in pairs if other.shapes != case.shapes]
        errors = [error for error, _ in own._by_sample(case).values()]
        return bool(errors and elsewhere and np.median(errors) > max(elsewhere))

    return any(is_worse(c, each) for c, each in pairs if c.label != SAMPLES and not each.passed)
