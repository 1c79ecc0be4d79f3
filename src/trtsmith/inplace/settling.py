"""Keeps the engines that are faster, and with which the run's result holds."""

import logging
import math
from collections.abc import Mapping, Sequence

from trtsmith.frontends.frameworks.adapter import summary
from trtsmith.inplace.candidates import Candidate
from trtsmith.inplace.checking import faulty
from trtsmith.inplace.judging.answers import Verdict
from trtsmith.inplace.judging.job import Job
from trtsmith.inplace.results import label
from trtsmith.inplace.stand_in import StandIn
from trtsmith.inplace.timing import seconds_of
from trtsmith.inplace.workshop import Workshop

log = logging.getLogger(__name__)

_NOISE = 1.03  # Between two timings of the same run.


def on_trial(candidates: Sequence[Candidate]) -> list[StandIn]:
    return [StandIn(each.site, each.engines, quiet=True) for each in candidates]


class Settlement:
    def __init__(self, job: Job, workshop: Workshop, candidates: Sequence[Candidate]) -> None:
        self._job, self._workshop, self._candidates = job, workshop, candidates
        self._must_gain = workshop.gpu is not None

    @property
    def built(self) -> list[Candidate]:
        return [each for each in self._candidates if each.engines]

    def settle(self) -> tuple[Verdict, float, float]:
        """Return the verdict on what is left, and the run's seconds before and after."""
        fresh = self.built
        while True:
            while fresh and (faults := faulty(self._job, fresh)):
                stale = [each for each in faults if any(e.cached for e in each.engines)]
                others = {each: fault for each, fault in faults.items() if each not in stale}
                fresh = [*self._renew(stale), *self._widen(others)]
            if untimed := [each for each in self.built if each.speedup is None]:
                self._drop_slower(untimed)
            verdict, idle = self._trial(self.built)
            if not self.built or (verdict.passed and not idle):
                break
            for each in idle if verdict.passed else ():  # The result has proven nothing of it.
                each.refuse("With the other engines in place, none of its calls suited its own.")
            fresh = [] if verdict.passed else self._widen(self._at_fault(verdict))
        if not self.built:
            return verdict, self._job.seconds, self._job.seconds
        before, after = self._job.in_turns((), on_trial(self.built))
        if self._must_gain and after > _NOISE * before:
            for each in self.built:
                each.refuse(f"With its engines, the whole run was slower: {before / after:.2f}x.")
            return self._job.judge(), before, before
        return verdict, before, after

    def _trial(self, candidates: Sequence[Candidate]) -> tuple[Verdict, list[Candidate]]:
        """Judge the run with these parts' engines. Also list those that were never used."""
        try:
            verdict = self._job.judge(stand_ins := on_trial(candidates))
        except Exception as error:
            if not self._engines_cause_an_error(candidates):
                raise
            return Verdict(False, math.inf, f"the run fails with {summary(error)[:-1]}"), []
        used = (each.calls.on_engine for each in stand_ins)
        return verdict, [each for each, calls in zip(candidates, used, strict=True) if not calls]

    def _engines_cause_an_error(self, candidates: Sequence[Candidate]) -> bool:
        """The user's code may refuse what an engine gives. Any other error is theirs to see."""
        self._job.judge()
        try:
            self._job.judge(on_trial(candidates))
        except Exception:
            return True
        return False

    def _at_fault(self, together: Verdict) -> dict[Candidate, str]:
        """Blame each part that spoils the result by itself, or else the one that comes nearest."""
        built = self.built
        alone = {each: self._trial([each])[0] if len(built) > 1 else together for each in built}
        missing = {each: verdict for each, verdict in alone.items() if not verdict.passed}
        blamed = missing or {max(alone, key=lambda each: alone[each].excess): together}
        return {each: f"The run's result missed: {v.words}." for each, v in blamed.items()}

    def _renew(self, stale: Sequence[Candidate]) -> list[Candidate]:
        """Replace what the cache had, whose key misses such things as the environment."""
        orders = (self._workshop.order([each], each.precision, anew=True) for each in stale)
        self._workshop.fill([order for listed in orders for order in listed])
        return [each for each in stale if each.engines]

    def _widen(self, faults: Mapping[Candidate, str]) -> list[Candidate]:
        """Build them in FP32, and return those that got engines. Any that were, go back."""
        narrow = []
        for each, fault in faults.items():
            log.info("%s is at fault. %s", label(each.site.name), fault)
            if each.precision == "fp32" or all(e.facts.precision == "fp32" for e in each.engines):
                each.refuse(f"{fault[:-1]}, also in FP32.")
            else:
                each.remark, each.speedup = f"In {each.precision}: {fault}", None
                narrow.append(each)
        self._workshop.fill(self._workshop.order(narrow, "fp32"))
        return [each for each in narrow if each.engines]

    def _drop_slower(self, candidates: Sequence[Candidate]) -> None:
        try:
            eager, ours = seconds_of(self._job, candidates, on_trial(candidates))
        except Exception:
            if not self._engines_cause_an_error(candidates):
                raise
            return  # The trial will find the part at fault.
        for each, before, after in zip(candidates, eager, ours, strict=True):
            each.seconds, each.speedup = before, before / after if after else None
            if self._must_gain and after >= before:
                each.refuse("Its engine is no faster.")
