"""The trials that a search may make, its deadline, and what it tells the user meanwhile.

Trials decide the result. The clock does so only where `cut_short` says it.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from trtsmith.core.progress import DETAIL

log = logging.getLogger(__name__)

WHOLE_RESULT = 10  # The trials that building or checking a whole result counts for.
_SECONDS_BETWEEN_LINES = 10
_ENDLESS = 1e6  # Shares of the time are set aside, so it must be finite.


class Allowance(NamedTuple):
    trials: float = 0
    seconds: float = 0

    def times(self, factor: float) -> "Allowance":
        return Allowance(factor * self.trials, factor * self.seconds)


NOTHING = Allowance()


class Budget:
    def __init__(self, whole: Allowance, now: Callable[[], float] = time.monotonic) -> None:
        self.whole = Allowance(whole.trials, min(whole.seconds, _ENDLESS))
        self.evaluations, self.exhausted, self.cut_short = 0, False, False
        self.spent, self._last_seconds = 0, 0.0
        self._now = now
        self._start = self._last_line = now()
        self._best = "none has passed yet"

    @property
    def left(self) -> Allowance:
        seconds = self.whole.seconds - (self._now() - self._start)
        return Allowance(self.whole.trials - self.spent, seconds)

    def grant(self, wanted: int, keeping: Allowance = NOTHING) -> int:
        """Return how many of these trials would leave so much over."""
        left = self.left
        by_count = max(0, min(wanted, int(left.trials - keeping.trials)))
        by_clock = max(0, int((left.seconds - keeping.seconds) / max(self._last_seconds, 1e-3)))
        self.exhausted |= by_count < wanted
        self.cut_short |= by_clock < by_count
        return min(by_count, by_clock)

    def allows(self, keeping: Allowance = NOTHING) -> bool:
        return self.grant(1, keeping) == 1

    @contextlib.contextmanager
    def trial(self, cost: int = 1) -> Iterator[None]:
        began = self._now()
        yield
        self.evaluations, self.spent = self.evaluations + 1, self.spent + cost
        self._last_seconds = self._now() - began
        words = f"{self.spent} of at most {self.whole.trials:g} trials; {self._best}"
        if self._now() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = self._now()
            log.info("Searching: %s", words)
        else:
            log.log(DETAIL, "%s", words, extra={"done": self.spent, "total": self.whole.trials})

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        began = self._now()
        try:
            yield
        finally:
            self._start += self._now() - began

    def found(self, share: float, precision: str) -> None:
        self._best = f"the best that passes has {share:.1%} in {precision}"
