"""Descriptions and names of tensors. The command line reads them, so they need no NumPy."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trtsmith.errors import InputError

Shape = tuple[int, ...]


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. A dynamic axis is its symbolic name, or None if it has none."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...]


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
    """Key a call's arguments by input name, in the model's order."""
    if not isinstance(inputs, (dict, Mapping)):  # A dict is told apart much more quickly.
        if len(specs) == 1:
            return {specs[0].name: inputs}
        names = quoted(spec.name for spec in specs)
        raise InputError(f"The model has {len(specs)} inputs ({names}). Pass them by name.")
    named = {spec.name: inputs[spec.name] for spec in specs if spec.name in inputs}
    if not len(named) == len(specs) == len(inputs):
        missing = [spec.name for spec in specs if spec.name not in named]
        unknown = [name for name in inputs if name not in named]
        kinds = {"missing": missing, "unknown": unknown}
        faults = [f"{kind} {quoted(names)}" for kind, names in kinds.items() if names]
        raise InputError(
            f"Wrong input names: {'; '.join(faults)}. "
            f"Pass exactly {quoted(spec.name for spec in specs)}."
        )
    return named
