"""Calls that each take the state of the one before, in which errors can add up."""

from collections.abc import Callable, Sequence

import numpy as np

from trtsmith.core.arrays import Arrays, is_finite
from trtsmith.core.state import feeds_of
from trtsmith.core.tensors import TensorSpec, held
from trtsmith.errors import ExecutionError
from trtsmith.runtime.runner import Runner
from trtsmith.verification.cases import SEQUENCE, Call, Case

_MOST_GROWTH = 1000  # An input that grows more is scaled in place, and is not meant to come back.


def sequence_of(
    step: Callable[[int, Arrays], Call], specs: Sequence[TensorSpec], length: int
) -> list[Case]:
    """Record it, for as long as the source can go on. `step` takes a number and the state."""
    feeds, calls, state = feeds_of(specs), list[Call](), Arrays()
    written = [feeds[spec.name] for spec in specs if not held([spec])]
    for number in range(length):
        try:
            call = step(number, state)
        except ExecutionError:
            break
        if calls and _overflows(calls[0].outputs, call.outputs, written):
            break
        calls.append(call)
        state = {name: call.outputs[output] for name, output in feeds.items()}
    return [Case(SEQUENCE, [c], before=calls[:n], feeds=feeds) for n, c in enumerate(calls)]


def _overflows(first: Arrays, now: Arrays, written: Sequence[str]) -> bool:
    def size(array: np.ndarray) -> float:
        return np.abs(array.astype(np.float64)).max(initial=1)

    return any(is_finite(first[name]) and not is_finite(now[name]) for name in first) or any(
        size(now[name]) > _MOST_GROWTH * size(first[name]) for name in written
    )


def in_its_sequence(runner: Runner, case: Case, states: dict[Call, Arrays]) -> Arrays:
    """Run a case after the calls that lead to it. `states` keeps what this runner left in each."""
    if not case.feeds:
        return runner(case.inputs)
    state, outputs = Arrays(), Arrays()
    for call in (*case.before, *case.parts):
        if call not in states or call in case.parts:
            outputs = runner(call.inputs | state)
            # Another shape or a missing output is a miss of its own, in the call that gave it.
            states[call] = {
                name: outputs[output]
                for name, output in case.feeds.items()
                if output in outputs and outputs[output].shape == call.inputs[name].shape
            }
        state = states[call]
    return outputs
