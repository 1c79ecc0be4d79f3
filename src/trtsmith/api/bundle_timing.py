"""Times the stages of a bundle that generates, as its loop runs them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.core.timing import Latency, time_calls
from trtsmith.errors import InputError
from trtsmith.formats.generation import STEP
from trtsmith.formats.options.commands import BenchSpec, VerifySpec
from trtsmith.prepare.trials import trials_of
from trtsmith.runtime.runner import Runner
from trtsmith.runtime.token_loop import LOGITS, TokenLoop

_TAKEN = {"seconds", "layers", "report", "device", "plugins", "data", "columns"}


class Stage(NamedTuple):
    name: str
    part: Runner
    inputs: Arrays  # Of one call of that part,
    calls: int  # and how many calls the stage makes for a batch.
    host: Latency


def refuse_idle_options(spec: BenchSpec) -> None:
    given = spec.given().keys() - _TAKEN
    if flag := next((each.flag for each in spec.declared() if each.name in given), None):
        raise InputError(f"{flag} does not go with a bundle that generates. Leave it out.")


def timed_stages(loop: TokenLoop, spec: BenchSpec) -> tuple[list[Stage], np.ndarray]:
    """Time a full batch of one item. Return that item's logits after one token too."""
    own, drawn = loop.generation, VerifySpec(data=spec.data, columns=spec.columns, max_samples=1)
    requests = [replace(trials_of(own, drawn)[0].request, forced=[own.pad])] * own.batch
    begun, calls = loop.begin(requests), list(loop.first_inputs(requests))
    # On a GPU, the steps of a text share the cost of putting its state in place.
    steps = own.max_tokens if loop.step.is_engine else 1

    def stages() -> Iterator[Stage]:
        host = time_calls(lambda: loop.begin(requests), spec.seconds)
        yield Stage(own.parts[0], loop.first, calls[0], len(calls), host)
        host = time_calls(lambda: loop.advance(begun, steps), spec.seconds)
        each = host.median_ms / steps, host.p90_ms / steps, host.p99_ms / steps
        blank = {s.name: np.zeros(np.array(s.shape), s.dtype) for s in loop.step.inputs}
        yield Stage(STEP, loop.step, blank, 1, Latency(*each, host.runs))

    return list(stages()), loop.logits_in(loop.advance(begun, 1, [LOGITS]))[0]
