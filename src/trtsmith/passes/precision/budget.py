"""The time that a search may take, and what it tells the user meanwhile."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from trtsmith.core.progress import DETAIL

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10
_ENDLESS = 1e6  # Shares of the time are set aside, so it must be finite.


class Budget:
    def __init__(self, seconds: float, now: Callable[[], float] = time.monotonic) -> None:
        self.seconds, self.trials, self.ran_out = min(seconds, _ENDLESS), 0, False
        self.trial_seconds = 0.0  # What the last one took.
        self._now = now
        self._start = self._last_line = now()
        self._best = "none has passed yet"

    @property
    def left(self) -> float:
        return self.seconds - (self._now() - self._start)

    def allows(self, keeping: float = 0) -> bool:
        """Tell whether one more trial would leave so many seconds over."""
        fits = self.left - self.trial_seconds > keeping
        self.ran_out |= not fits
        return fits

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        began = self._now()
        yield
        self.trials, self.trial_seconds = self.trials + 1, self._now() - began
        spent = self.seconds - self.left
        words = f"{self.trials} graphs tried in {spent:.0f} of {self.seconds:g} s; {self._best}"
        if self._now() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = self._now()
            log.info("Searching: %s", words)
        else:
            log.log(DETAIL, "%s", words, extra={"done": spent, "total": self.seconds})

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        began = self._now()
        try:
            yield
        finally:
            self._start += self._now() - began

    def found(self, share: float, precision: str) -> None:
        self._best = f"the best that passes has {share:.1%} in {precision}"
