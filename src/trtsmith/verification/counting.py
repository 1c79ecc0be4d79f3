"""Decides a metric over all calls. A sample counts once, with the worst of its runs."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trtsmith.verification import metrics
from trtsmith.verification.agreements import Agreement
from trtsmith.verification.cases import SampleKey
from trtsmith.verification.compare import Difference
from trtsmith.verification.limits import ENOUGH

_DOUBT = 0.05  # The bound holds with 95% confidence.

Rows = Sequence[tuple[SampleKey, metrics.Tally]]  # Of one call.


@dataclass(frozen=True)
class Count:
    """How many samples keep their whole answer, under one metric."""

    metric: str
    samples: int
    unchanged: int
    bound: float  # The share of such samples that keep theirs, at least, with 95% confidence.

    def in_words(self) -> str:
        shown = f"{math.floor(1000 * self.bound) / 10:g}%"
        count = f"{self.unchanged} of {self.samples} answers are unchanged"
        return f"{count} (at least {shown} of such answers, with 95% confidence)"


class Counted:
    def __init__(self, bound: Agreement, by_case: Sequence[Rows], is_real: bool) -> None:
        """Unless the samples are real, a lenient metric is only counted."""
        self._bound, self._is_real, worst = bound, is_real, dict[SampleKey, metrics.Tally]()
        for key, tally in (row for rows in by_case for row in rows):
            worst[key] = max(worst.get(key, tally), tally, key=_misses_and_count)
        whole = metrics.pooled(worst.values())
        self.agreement = metrics.agreement(whole)
        self._score = metrics.agreement(whole, bound.totals)  # A part may miss as the whole may.
        self._least = bound.metric.least
        if bound.lenient:  # All classes count together, as a rare one may be a single close call.
            misses, count = _misses_and_count(whole)
            self._score = metrics.agreement({"": (misses, count)})
            self._least = _least_by_chance(self._least, count) if is_real and count else 0.0
        self.changed = [key for key, tally in worst.items() if _misses_and_count(tally)[0]]
        kept = len(worst) - len(self.changed)
        self.count = Count(bound.metric.name, len(worst), kept, lower_bound(kept, len(worst)))

    @property
    def shows_enough(self) -> bool:
        """Whole answers count, as 99% of the letters may leave a quarter of the texts changed."""
        is_enough = self._is_real and self.count.bound >= lower_bound(ENOUGH, ENOUGH)
        return is_enough and self.agreement >= self._bound.metric.least

    def applied(self, before: Difference, rows: Rows) -> Difference:
        """Judge one output in one call. The calls that hold a change bear the miss."""
        if not (tallies := [tally for _, tally in rows]):
            return before
        metric, least = self._bound.metric, self._least
        own = metrics.agreement(metrics.pooled(tallies))
        scores, fault = [metrics.agreement(tally) for tally in tallies], None
        if own < 1 and self._score < least:
            fault = f"its {metric.name} agreement is {self.agreement:.2%} over all samples"
        elif any(map(self._bound.is_ruined, tallies)):
            fault = f"one sample's {metric.name} agreement is {min(scores):.2%}"
        steers = own < 1 and least and (fault or not self._bound.lenient)
        excess = (1 - self._score) / max(1 - least, 1e-6) if steers else 0
        return replace(
            before,
            passed=before.passed and not fault,
            fault=before.fault or (fault and f"{fault}, and must be {least:.2%}"),
            metric=metric.name,
            agreement=own,
            least=least,
            sample=int(np.argmin(scores)) if fault and before.passed else before.sample,
            excess=max(before.excess, excess, 1.01 if fault else 0),
        )


def _misses_and_count(tally: metrics.Tally) -> tuple[float, float]:
    return sum(misses for misses, _ in tally.values()), sum(count for _, count in tally.values())


def _least_by_chance(least: float, count: float) -> float:
    """Return the agreement under which so many answers show that the true one is under `least`.

    The root of a count of rare events has a standard deviation of a half.
    """
    root = math.sqrt((1 - least) * count) + statistics.NormalDist(sigma=0.5).inv_cdf(1 - _DOUBT)
    return max(0.0, 1 - root**2 / count)


def lower_bound(kept: int, total: int) -> float:
    """Return Clopper and Pearson's one-sided bound on the share, by halving."""
    counts = np.arange(kept, total + 1)
    ways = np.array(
        [math.lgamma(total + 1) - math.lgamma(n + 1) - math.lgamma(total - n + 1) for n in counts]
    )
    low, high = 0.0, 1.0
    for _ in range(30 if kept else 0):
        share = (low + high) / 2
        chance = np.exp(
            ways + counts * math.log(share) + (total - counts) * math.log1p(-share)
        ).sum()
        low, high = (share, high) if chance < _DOUBT else (low, share)
    return low
