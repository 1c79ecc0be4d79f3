"""Descriptions and names of tensors. The command line reads them, so they need no NumPy."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trtsmith.errors import InputError

Shape = tuple[int, ...]

MASK = "attention_mask"
PAST, PRESENT = "past_key_values", "present"  # How a key-value cache's inputs and outputs begin.


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. A dynamic axis is its symbolic name, or None if it has none."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...]


@dataclass(frozen=True)
class Default:
    """What an input is if a call leaves it out: a mask of ones, or a cache that is empty."""

    like: str  # The input whose tokens it belongs to.
    fed_by: str | None = None  # For a cache, the output that the next call takes here.
    room: int = 0  # For a cache, the most tokens that it holds unless a range is given.


@dataclass(frozen=True)
class OptionalInput(TensorSpec):
    default: Default = field(metadata={"json": False})

    def fill(self, like: Any) -> Any:
        import numpy as np

        if not self.default.fed_by:
            return np.ones(np.shape(like)[:2], self.dtype)
        sizes = (size if isinstance(size, int) else 0 for size in self.shape[1:])
        return np.zeros((*np.shape(like)[:1], *sizes), self.dtype)


@dataclass(frozen=True)
class Carry:
    """How an input gets its value from the call before."""

    output: str
    start: str | None = None  # Bytes, through zlib and Base64. "" is zeros, and None the caller's.
    dtype: str = ""  # Of those bytes.
    returned: bool = False  # Whether the output is one of the model's own results too.


@dataclass(frozen=True)
class StateInput(TensorSpec):
    carry: Carry = field(metadata={"json": False})


def state_of(specs: Iterable[TensorSpec]) -> dict[str, Carry]:
    return {spec.name: spec.carry for spec in specs if isinstance(spec, StateInput)}


def held(specs: Iterable[TensorSpec]) -> list[StateInput]:
    """Pick the state that the model held itself. The rest is its caller's."""
    return [s for s in specs if isinstance(s, StateInput) and s.carry.start is not None]


def defaults_of(specs: Iterable[TensorSpec]) -> dict[str, Default]:
    return {spec.name: spec.default for spec in specs if isinstance(spec, OptionalInput)}


def with_defaults(
    specs: Iterable[TensorSpec], defaults: Mapping[str, Default]
) -> tuple[TensorSpec, ...]:
    return tuple(
        OptionalInput(s.name, s.dtype, s.shape, defaults[s.name]) if s.name in defaults else s
        for s in specs
    )


def required(specs: Iterable[TensorSpec]) -> list[TensorSpec]:
    """Pick those that the user's data must hold."""
    return [spec for spec in specs if not isinstance(spec, OptionalInput) and not held([spec])]


def is_ids(name: str) -> bool:
    """Guess whether an input holds a row of indices for each sample, as `input_ids` does."""
    return name.endswith("_ids")


def is_mask(name: str) -> bool:
    """Guess whether an input holds only 0 and 1. ONNX has no better clue than its name."""
    return "mask" in name.lower()


def quoted(names: Iterable[object]) -> str:
    return ", ".join(repr(name) for name in names)


def as_names(given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def some_names(names: Iterable[str | None]) -> str:
    listed = list(dict.fromkeys(names))
    return quoted(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")


def by_name(inputs: Any, specs: Sequence[TensorSpec]) -> dict[str, Any]:
    """Key a call's arguments by input name, in the model's order. Defaults fill the gaps."""
    if not isinstance(inputs, (dict, Mapping)):  # A dict is told apart much more quickly.
        if len(specs) == 1:
            return {specs[0].name: inputs}
        if len(needed := required(specs)) == 1:
            return by_name({needed[0].name: inputs}, specs)
        names = quoted(spec.name for spec in specs)
        raise InputError(f"The model has {len(specs)} inputs ({names}). Pass them by name.")
    named = {spec.name: inputs[spec.name] for spec in specs if spec.name in inputs}
    if not len(named) == len(specs) == len(inputs):
        if filled := _defaults_for(inputs, specs):
            return by_name({**inputs, **filled}, specs)
        missing = [spec.name for spec in specs if spec.name not in named]
        unknown = [name for name in inputs if name not in named]
        if state := [spec.name for spec in held(specs) if spec.name in missing]:
            raise InputError(
                f"The model keeps state between calls, and this call lacks {some_names(state)}. "
                "Call what `sequence()` returns, which keeps it, or pass it each time."
            )
        kinds = {"missing": missing, "unknown": unknown}
        faults = [f"{kind} {quoted(names)}" for kind, names in kinds.items() if names]
        raise InputError(
            f"Wrong input names: {'; '.join(faults)}. "
            f"Pass exactly {quoted(spec.name for spec in specs)}."
        )
    return named


def _defaults_for(inputs: Mapping[str, Any], specs: Sequence[TensorSpec]) -> dict[str, Any]:
    """Make the optional inputs that are absent. A cache is given whole or not at all."""
    optional = [spec for spec in specs if isinstance(spec, OptionalInput)]
    has_cache = any(spec.default.fed_by and spec.name in inputs for spec in optional)
    return {
        spec.name: spec.fill(inputs[spec.default.like])
        for spec in optional
        if spec.name not in inputs
        and spec.default.like in inputs
        and not (has_cache and spec.default.fed_by)
    }
