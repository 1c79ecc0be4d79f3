"""Turns the state that a model holds into further inputs and outputs, and proves that it is all."""

import contextlib
from collections.abc import Callable, Sequence

import numpy as np

from trtsmith.core.tensors import Shape, is_mask, some_names
from trtsmith.frontends.frameworks.state import Arrays, Carrier, State, differ, differing, refusal

Run = Callable[[Arrays], Arrays]

_CALLS = 6
_LOUD = 1000  # A peak or an alarm may move only at such inputs.


class Uncarried(Exception):
    """The model has state that cannot be passed."""


def trial_calls(inputs: dict[str, tuple[Shape, str]], most: int) -> list[Arrays]:
    """Make up calls, given each input's shape and type. Integers take turns at `most` and 0."""
    random = np.random.default_rng(0)

    def draw(number: int, name: str, shape: Shape, dtype: str) -> np.ndarray:
        if np.dtype(dtype).kind == "f":
            return np.asarray(random.standard_normal(shape, np.float32), dtype)
        return np.full(shape, most if is_mask(name) or number % 2 == 0 else 0, dtype)

    return [{n: draw(i, n, *each) for n, each in inputs.items()} for i in range(_CALLS)]


def find_carrier(
    run: Run,
    carried: Callable[[Carrier, Arrays, Arrays], tuple[Arrays, Arrays]],
    calls: Sequence[Arrays],
    state: State,
) -> Carrier:
    """Return what passes the model's state in and out. It is empty if no tensor is state.

    The model must give the same when it is `run` on its own, and when its state is `carried`: that
    takes the inputs and the state, and gives the outputs and the new state.
    """

    def call(inputs: Arrays) -> Arrays:
        with state.same_randomness():
            return run(inputs)

    results = [call(calls[0])]
    if not state.has_written():
        return Carrier()
    seen = [state.now()]
    with contextlib.suppress(Exception):  # A short cache may be full.
        for inputs in calls[1:]:
            results.append(call(inputs))
            seen.append(state.now())
    if len(results) < 2:
        raise ValueError("the model takes only one of these calls")
    carrier = state.carrier(moving := differing(seen))
    with contextlib.suppress(Exception):  # The model may refuse such values.
        call({n: np.asarray(a * _LOUD) if a.dtype.kind == "f" else a for n, a in calls[1].items()})
    remembers = True  # Also if it no longer takes its first call.
    with contextlib.suppress(Exception):
        again, before = call(calls[0]), state.now()
        call(calls[0])
        remembers = differ(results[0], again) or bool(differing([before, state.now()]))
    state.restore()
    if not remembers:
        return Carrier()
    if left := [name for name in moving if not carrier.covers(name)]:
        raise Uncarried(refusal(f"in {some_names(left)}"))
    values, why = carrier.start, refusal(f"in {some_names(moving or carrier.start)}")
    for inputs, expected in zip(calls, results, strict=False) if values else ():
        try:
            with state.same_randomness():
                outputs, values = carried(carrier, inputs, values)
        except Exception as error:
            raise Uncarried(why) from error
        if differ(expected, outputs):
            raise Uncarried(why)
    return carrier


def fed_inputs(run: Run, written: dict[str, str], calls: Sequence[Arrays]) -> dict[str, str]:
    """Pick the written inputs that are state: those that take in other inputs, and counters.

    One that is only scaled or clipped in place is not meant for the next call.
    """
    first = calls[0]
    if written.keys() >= first.keys():
        return {}
    one, other = run(first), run(calls[1] | {name: first[name] for name in written})
    return {
        name: output
        for name, output in written.items()
        if one[output].shape == first[name].shape
        and (first[name].dtype.kind in "iu" or differ({"": one[output]}, {"": other[output]}))
    }
