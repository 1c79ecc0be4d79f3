"""The inputs that a framework's model gets for its state, and what the user is told of them."""

import math
from collections.abc import Iterator, Sequence

from trtsmith.core.shapes import Profile, Range
from trtsmith.core.tensors import Shape, TensorSpec, held, some_names, state_of
from trtsmith.formats.records import Repair

WRITTEN = "written-input"

_USUAL_SIZE = 8
_MOST_VALUES = 1 << 25


def trial_shapes(
    inputs: Sequence[TensorSpec], ranges: Sequence[Profile], batch: Range | None
) -> dict[str, Shape] | None:
    """Return the least shapes in range that are not empty, unless even those are huge."""
    known = {
        symbol: axis
        for spec in inputs
        for symbol, axis in zip(spec.shape, (*ranges, {})[0].get(spec.name, ()), strict=False)
    }

    def size(index: int, symbol: int | str | None) -> int:
        if isinstance(symbol, int):
            return symbol
        if axis := known.get(symbol) or (None if index else batch):
            return axis.min or axis.opt
        return _USUAL_SIZE if index else 1

    shapes = {s.name: tuple(size(*each) for each in enumerate(s.shape)) for s in inputs}
    return shapes if sum(map(math.prod, shapes.values())) <= _MOST_VALUES else None


def side_effects(
    inputs: Sequence[TensorSpec], written: dict[str, str], idle: Sequence[str]
) -> Iterator[Repair]:
    for name, output in written.items():
        kept = " `sequence()` passes that to the next call." if name in state_of(inputs) else ""
        yield Repair(
            WRITTEN,
            f"The model writes into input {name!r}. Its new value is the output {output!r}.{kept}",
        )
    if state := held(inputs):
        yield Repair(
            WRITTEN,
            f"The model keeps state, which is now the inputs {some_names(s.name for s in state)}. "
            f"The new values are the outputs {some_names(s.carry.output for s in state)}.",
        )
    if idle:
        yield Repair(
            "idle-state",
            f"The model keeps {some_names(idle)} from its last call. No result was seen to "
            "depend on that, so the graph leaves it out.",
        )


def state_notes(inputs: Sequence[TensorSpec]) -> Iterator[str]:
    if state := held(inputs):
        warm = any(each.carry.start for each in state)
        yield (
            "The model keeps state between calls. Run it through `trtsmith.load(...).sequence()`, "
            f"which starts from {'the values that the model held just now' if warm else 'zeros'}."
        )


def state_advice(inputs: Sequence[TensorSpec]) -> str:
    """Say what else may be wrong with a call that the source cannot take."""
    if not (state := held(inputs)):
        return ""
    name, shape = state[0].name, state[0].shape
    return f" The state {name!r} keeps the shape {shape}: give the axes that it follows one size."
