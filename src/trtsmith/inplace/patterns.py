"""A call's arguments or its result, as tensors and a pattern that holds all the rest.

Unlike the trees of a manifest, a pattern can be hashed, keeps the very classes, and shows where one
tensor appears twice. Each call makes one, so it is built of plain tuples.
"""

import collections
import dataclasses
import enum
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

Pattern = tuple[Any, ...]
Route = tuple[Any, ...]

TENSOR, CONSTANT, SEQUENCE, RECORD = "tensor", "constant", "sequence", "record"
PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
_CONSTANTS = frozenset({type(None), bool, int, str, bytes, torch.dtype, torch.device, torch.Size})
_NAMESPACES = (types.SimpleNamespace, collections.UserDict)
_DEEPEST = 16


class Opaque(Exception):
    """A value that no engine can take or give. The message names its kind."""


def describe(value: Any, tensors: list[torch.Tensor], depth: int = 0) -> Pattern:
    """Return the pattern, and add to `tensors` those that it does not hold yet."""
    kind = type(value)
    if kind in PLAIN_TENSORS:
        if value.is_nested or value.layout is not torch.strided:
            raise Opaque("nested or sparse tensor")
        for index, known in enumerate(tensors):  # noqa: B007
            if known is value:
                break
        else:
            index = len(tensors)
            tensors.append(value)
        return TENSOR, index, value.dtype, value.device, value.ndim
    if kind in _CONSTANTS or isinstance(value, enum.Enum):
        return CONSTANT, kind, value
    if kind is float:
        return CONSTANT, kind, repr(value)  # NaN equals itself then, and -0.0 differs from 0.0.
    if depth < _DEEPEST:
        if kind is tuple or kind is list or _is_named_tuple(value):
            return SEQUENCE, kind, tuple([describe(each, tensors, depth + 1) for each in value])
        if kind is dict:
            return RECORD, kind, _entries(value, tensors, depth), ()
        if _is_record(value):
            items = _entries(value, tensors, depth) if isinstance(value, dict) else ()
            return RECORD, kind, items, _entries(_attributes(value), tensors, depth)
    raise Opaque(kind.__name__)


def _entries(mapping: Mapping[Any, Any], tensors: list[torch.Tensor], depth: int) -> Pattern:
    if not _CONSTANTS.issuperset(map(type, mapping)):
        raise Opaque("dict with objects as keys")
    return tuple([(key, describe(each, tensors, depth + 1)) for key, each in mapping.items()])


def _is_named_tuple(value: Any) -> bool:
    named = hasattr(value, "_fields") or hasattr(value, "n_sequence_fields")
    return isinstance(value, tuple) and named and not getattr(value, "__dict__", None)


def _is_record(value: Any) -> bool:
    if isinstance(value, collections.defaultdict | type | torch.nn.Module):
        return False
    return isinstance(value, (dict, *_NAMESPACES)) or dataclasses.is_dataclass(value)


def _attributes(record: Any) -> dict[str, Any]:
    if hasattr(record, "__dict__") or not dataclasses.is_dataclass(record):
        return getattr(record, "__dict__", {})
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def rebuild(pattern: Pattern, tensors: Sequence[torch.Tensor]) -> Any:
    """No `__init__` runs, as the fields that were described have been through it already."""
    if pattern[0] == TENSOR:
        return tensors[pattern[1]]
    form, kind, content = pattern[:3]
    if form == CONSTANT:
        return float(content) if kind is float else content
    if form == SEQUENCE:
        items = [rebuild(each, tensors) for each in content]
        return tuple.__new__(kind, items) if hasattr(kind, "_fields") else kind(items)
    record = kind.__new__(kind)
    base: Any = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
    for key, each in content:
        base.__setitem__(record, key, rebuild(each, tensors))
    for key, each in pattern[3]:
        object.__setattr__(record, key, rebuild(each, tensors))
    return record


def leaves(pattern: Pattern, route: Route = ()) -> Iterator[tuple[Route, Pattern]]:
    if pattern[0] in (TENSOR, CONSTANT):
        yield route, pattern
        return
    parts = enumerate(pattern[2]) if pattern[0] == SEQUENCE else (*pattern[2], *pattern[3])
    for key, part in parts:
        yield from leaves(part, (*route, key))


def tensors_at(pattern: Pattern, value: Any) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield each tensor with its index, from a value whose tensors may be traced or widened."""
    if pattern[0] == TENSOR:
        fits = isinstance(value, torch.Tensor)
        yield pattern[1], value
    elif pattern[0] == CONSTANT:
        is_placement = pattern[1] in (torch.dtype, torch.device)
        fits = type(value) is pattern[1] and (is_placement or describe(value, []) == pattern)
    elif pattern[0] == SEQUENCE:
        if fits := isinstance(value, tuple | list) and len(value) == len(pattern[2]):
            for part, each in zip(pattern[2], value, strict=True):
                yield from tensors_at(part, each)
    elif fits := type(value) is pattern[1]:
        items = dict(value.items()) if isinstance(value, dict) else {}
        for parts, found in zip(pattern[2:], (items, _attributes(value)), strict=True):
            fits = fits and [key for key, _ in parts] == list(found)
            for key, part in parts if fits else ():
                yield from tensors_at(part, found[key])
    if not fits:
        raise ValueError("Beside its tensors, the result differs from call to call")


def first_difference(one: Pattern, other: Pattern) -> str:
    """Name the first place at which two patterns differ, if it is a leaf."""
    ours, theirs = dict(leaves(one)), dict(leaves(other))
    routes = (route for route in ours | theirs if ours.get(route) != theirs.get(route))
    return ".".join(map(str, next(routes, ())))
