"""Times parts within the run, so that each call has its real arguments and all of its overhead."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from trtsmith.inplace.candidates import Candidate
from trtsmith.inplace.judging.job import Job
from trtsmith.inplace.replacing import Replacement


def seconds_of(
    job: Job, candidates: Sequence[Candidate], stand_ins: Sequence[Replacement]
) -> list[list[float]]:
    """Return the time that each spends in one run: in PyTorch, and with the stand-ins."""
    timers = [_Timer(each.site.module, job) for each in candidates]
    return job.in_turns(
        timers, [*stand_ins, *timers], figure=lambda _: [each.reset() for each in timers]
    )


class _Timer(Replacement):
    def __init__(self, module: torch.nn.Module, job: Job) -> None:
        super().__init__(module)
        self._job, self._seconds = job, 0.0

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._job.synchronize()
        began = time.perf_counter()
        result = self.original(*args, **kwargs)
        self._job.synchronize()
        self._seconds += time.perf_counter() - began
        return result

    def reset(self) -> float:
        seconds, self._seconds = self._seconds, 0.0
        return seconds
