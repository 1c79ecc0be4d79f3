"""`--values`: inputs that are frozen, and the ranges of inputs whose values are a shape."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from trtsmith.core.arrays import Arrays, conform
from trtsmith.core.shapes import Range, ValueRanges, admits, any_size
from trtsmith.core.tensors import TensorSpec, quoted
from trtsmith.errors import InputError

_LONGEST_SHAPE = 64


def may_be_shape(spec: TensorSpec) -> bool:
    return spec.dtype in ("int32", "int64") and all(
        len(spec.shape) == 1 and (not isinstance(size, int) or size <= _LONGEST_SHAPE)
        for size in spec.shape
    )


def parse_values(
    given: Mapping[str, Any] | None, specs: Sequence[TensorSpec]
) -> tuple[Arrays, ValueRanges]:
    """Return the inputs with one value, and those with an element written as MIN:OPT:MAX."""
    by_name, frozen, ranges = {spec.name: spec for spec in specs}, {}, {}
    for name, value in (given or {}).items():
        if name not in by_name:
            raise InputError(f"The model has no input {name!r}. Use {quoted(by_name)}.")
        spec = by_name[name]
        corners = _corners(name, value) if isinstance(value, str) else [value] * 3
        low, best, high = (_shaped(spec, conform(spec, corner)) for corner in corners)
        if not isinstance(value, str) or ":" not in value:
            frozen[name] = best
        elif may_be_shape(spec) and (low <= best).all() and (best <= high).all():
            ranges[name] = tuple(map(Range, *(a.ravel().tolist() for a in (low, best, high))))
        else:
            raise InputError(
                f"Input {name!r} cannot take the range {value!r}. A range is for a short list of "
                "integers, and needs MIN <= OPT <= MAX."
            )
    return frozen, ranges


def value_ranges(given: Mapping[str, Any] | None, specs: Sequence[TensorSpec]) -> ValueRanges:
    """Return the ranges for these inputs. Frozen ones are no longer among them."""
    names = {spec.name for spec in specs}
    return parse_values({n: value for n, value in (given or {}).items() if n in names}, specs)[1]


def _corners(name: str, text: str) -> list[list[float]]:
    def number(word: str) -> float:
        word = {"true": "1", "false": "0"}.get(word.strip().lower(), word)
        return int(word) if word.strip().lstrip("-").isdecimal() else float(word)

    try:
        items = [[number(word) for word in item.split(":")] for item in text.split(",")]
    except ValueError:
        items = [[]]
    if any(len(item) not in (1, 3) for item in items):
        raise InputError(
            f"{text!r} are not values for {name!r}. Write numbers, or MIN:OPT:MAX for each that "
            "varies: 1,3,64:128:256,64:128:256."
        )
    return [[item[index % len(item)] for item in items] for index in range(3)]


def _shaped(spec: TensorSpec, array: np.ndarray) -> np.ndarray:
    shape = [size if isinstance(size, int) else -1 for size in spec.shape]
    if admits(any_size([spec]), {spec.name: array.shape}):
        return array
    if -1 not in shape and math.prod(shape) == array.size:
        return array.reshape(shape)
    raise InputError(
        f"Input {spec.name!r} has shape {spec.shape}. Give as many values as it holds."
    )


def values_at(ranges: ValueRanges, label: str, like: Arrays) -> Arrays:
    """Make the values for the case with this label, in the types and shapes of `like`."""

    def pick(axis: Range) -> int:
        return getattr(axis, label) if label in Range._fields else (axis.min + axis.opt + 1) // 2

    return {
        name: np.array([*map(pick, axes)], like[name].dtype).reshape(like[name].shape)
        for name, axes in ranges.items()
    }


def ranges_seen(specs: Sequence[TensorSpec], calls: Iterable[Arrays]) -> ValueRanges:
    """Return what the calls give each input that may be a shape."""
    listed, ranges = list(calls), {}
    for spec in filter(may_be_shape, specs):
        rows = [call[spec.name].ravel().tolist() for call in listed]
        if len({len(row) for row in rows}) == 1:
            columns = zip(*rows, strict=True)
            ranges[spec.name] = tuple(Range(min(seen), seen[0], max(seen)) for seen in columns)
    return ranges
