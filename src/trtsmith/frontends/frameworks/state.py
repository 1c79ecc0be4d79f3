"""Finds a model that remembers its earlier calls. An export would freeze what it remembers."""

import contextlib
import zlib
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from trtsmith.core.tensors import some_names
from trtsmith.errors import InputError

Arrays = dict[str, np.ndarray]

_ROUNDING = 1e-4  # A GPU may sum in another order at each call.


class Carrier:
    """Passes tensors that a model holds in and out of its calls. This kind passes none."""

    def __init__(self) -> None:
        self.start: Arrays = {}  # By the model's own name for each.

    def covers(self, name: str) -> bool:
        return name in self.start

    @contextlib.contextmanager
    def holding(self, model: Any, state: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Let the model hold these tensors in the block. The dict then gets their new values."""
        yield {}


class State:
    """What a model holds, from the moment at which this is made. This kind sees nothing."""

    repeats_randomness = False

    def now(self) -> dict[str, Hashable]:
        """Return by name a value that changes whenever that part does."""
        return {}

    def restore(self) -> None:
        """Put back what was there at the start."""

    def has_written(self) -> bool:
        """Tell whether the model has written a tensor that a `Carrier` might pass."""
        return False

    def carrier(self, moving: Collection[str]) -> Carrier:
        """Return one for those tensors. The `moving` parts have changed after the first call."""
        return Carrier()

    @contextlib.contextmanager
    def same_randomness(self) -> Iterator[None]:
        yield


def first_call(
    run: Callable[[Arrays], Arrays], inputs: Arrays, state: State
) -> tuple[Arrays, list[str]]:
    """Run the model, and refuse it if its results depend on the calls before.

    State that keeps changing while the inputs repeat is refused too, as it may count much later.
    Return the outputs, and the parts that only keep something of the last call. A table that the
    model fills once, and that is the same for any inputs, is none of these.
    """

    def call(arrays: Arrays) -> Arrays:
        with state.same_randomness():
            return run(arrays)

    def attempt(arrays: Arrays) -> Arrays | None:
        with contextlib.suppress(Exception):  # The model may refuse inputs that we made up.
            return call(arrays)
        return None

    others = {name: _other(array) for name, array in inputs.items()}
    seen, results = [state.now()], []
    for step, arrays in ((call, inputs), (attempt, others), (attempt, inputs)):
        results.append(step(arrays))
        seen.append(state.now())
    first, second, third = results
    assert first is not None
    changed, moving = differing(seen), differing(seen[1:])
    remembers = differ(first, third) and (bool(changed) or state.repeats_randomness)
    growing = list[str]()
    if moving:
        attempt(inputs)
        growing = differing([seen[-1], state.now()])
    if changed:
        state.restore()
        remembers = remembers or bool(growing) or differ(second, attempt(others))
        state.restore()
    if remembers:
        where = (
            f"in {some_names(growing or moving or changed)}"
            if changed
            else "outside its own attributes"
        )
        raise InputError(refusal(where))
    return first, moving


def refusal(where: str) -> str:
    return (
        f"The model keeps state between calls, {where}, and an engine would freeze it. State is "
        "carried only in tensors of one shape that a plain PyTorch module or a Keras 3 model holds "
        "from its start, each under one name. Keep it so, or make it an argument and return its "
        "new value, or stop changing it."
    )


def _other(array: np.ndarray) -> np.ndarray:
    turned = np.array(np.flip(array))
    return np.asarray(turned / 2 + 0.25, array.dtype) if array.dtype.kind == "f" else turned


def differing(states: Sequence[dict[str, Hashable]]) -> list[str]:
    names = dict.fromkeys(name for each in states for name in each)
    return [name for name in names if len({each.get(name) for each in states}) > 1]


def differ(one: Arrays | None, other: Arrays | None) -> bool:
    if one is None or other is None:
        return one is not other
    if [a.shape for a in one.values()] != [a.shape for a in other.values()]:
        return True
    pairs = zip(*([_finite(a) for a in each.values()] for each in (one, other)), strict=True)
    return any(np.linalg.norm(a - b) > _ROUNDING * np.linalg.norm(a) for a, b in pairs)


def _finite(array: np.ndarray) -> np.ndarray:
    return np.nan_to_num(array.astype(np.float64), nan=0.5, posinf=1, neginf=-1).ravel()


class Variables(State):
    """State that is held in arrays which can be read and assigned, as in Keras and Paddle."""

    def __init__(
        self,
        read: Callable[[], dict[str, np.ndarray]],
        assign: Callable[[str, np.ndarray], object],
        layers: Iterable[tuple[str, object]] = (),
    ) -> None:
        """The numbers that the `layers` hold as attributes are watched too."""
        self._read, self._assign, self._start = read, assign, read()
        self._layers = list(layers)

    def now(self) -> dict[str, Hashable]:
        numbers: dict[str, Hashable] = {
            f"{prefix}.{key}".lstrip("."): repr(value)
            for prefix, layer in self._layers
            for key, value in vars(layer).items()
            if isinstance(value, int | float)
        }
        return numbers | {name: checksum(array) for name, array in self._read().items()}

    def _changed(self) -> list[str]:
        now = self._read().items()
        return [n for n, a in now if n in self._start and checksum(a) != checksum(self._start[n])]

    def restore(self) -> None:
        for name in self._changed():
            self._assign(name, self._start[name])


def checksum(array: np.ndarray) -> Hashable:
    return array.shape, zlib.crc32(array.tobytes())
