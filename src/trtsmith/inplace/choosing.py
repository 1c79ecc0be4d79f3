"""Finds the largest parts that can be built, by descending into each that cannot."""

from collections.abc import Iterable, Sequence

from trtsmith.inplace.candidates import Candidate, children_of
from trtsmith.inplace.capturing import Order
from trtsmith.inplace.judging.job import Job
from trtsmith.inplace.observing import observe
from trtsmith.inplace.replacing import is_compiled
from trtsmith.inplace.workshop import Workshop

_LEAST_SHARE = 0.02
_LEAST_SECONDS = 100e-6  # Of one call. An engine's own call takes about half of that.


class Descent:
    def __init__(self, job: Job, workshop: Workshop, precision: str, most_parts: int) -> None:
        self._job, self._workshop = job, workshop
        self._precision, self._most_parts = precision, most_parts
        self.candidates: list[Candidate] = []
        self._met: set[int] = set()

    def search(self, roots: Iterable[Candidate]) -> None:
        """All that one run can rule out is ruled out first, so that builds start together."""
        level = self._new(roots)
        while level:
            orders: list[Order] = []
            while level:
                tried, lost = self._examine(level)
                orders += self._workshop.order(tried, self._precision)
                level = self._below([*lost, *(each for each in tried if each.refusal)])
            self._workshop.fill(orders)
            level = self._below(each.candidate for each in orders if each.candidate.refusal)

    def close(self) -> None:
        for each in self.candidates:
            each.close()

    def _new(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """A module that has two names is met once."""
        new = []
        for each in candidates:
            if id(each.site.module) not in self._met:
                self._met.add(id(each.site.module))
                new.append(each)
        self.candidates += new
        return new

    def _below(self, parents: Iterable[Candidate]) -> list[Candidate]:
        return self._new(child for parent in parents for child in children_of(parent))

    def _examine(self, level: Sequence[Candidate]) -> tuple[list[Candidate], list[Candidate]]:
        """Return those to build, and those to descend into."""
        for each in level:
            if is_compiled(each.site.module):
                each.refuse("It is compiled already, by TorchScript or torch.compile.")
        level = [each for each in level if not each.refusal]
        observe(self._job, level)
        tried, lost = [], []
        for each in sorted(level, key=lambda each: -each.seconds):
            if each.calls and (why := self._unimportant(each)):
                each.refuse(each.refusal or why)
            elif each.refusal or not each.calls:
                lost.append(each)
            elif (
                sum(bool(c.precision and not c.refusal) for c in self.candidates) < self._most_parts
            ):
                each.precision = self._precision
                tried.append(each)
            else:
                each.refuse(f"{self._most_parts} other parts were built. Raise max_parts.")
        return tried, lost

    def _unimportant(self, candidate: Candidate) -> str:
        module = candidate.site.module
        if not (candidate.is_root or [*module.parameters(), *module.buffers()]):
            return "It has no weights."
        if self._workshop.gpu is None:  # The CPU's times say nothing of a GPU's.
            return ""
        if candidate.seconds < _LEAST_SHARE * self._job.seconds:
            return f"It takes under {_LEAST_SHARE:.0%} of the time."
        if (each := candidate.seconds / candidate.calls) < _LEAST_SECONDS:
            return f"A call takes {each * 1e6:.0f} microseconds, which an engine cannot beat."
        return ""
