"""Nested arguments and results, as flat named tensors and a JSON description of the nesting."""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trtsmith.errors import InputError

Tree = dict[str, Any]  # `kind` is tensor, constant, tuple, list or dict.
Route = tuple[Any, ...]  # The keys and positions that lead to a part.


def flatten(value: Any, name: Callable[[Route, Any], str]) -> tuple[Tree, dict[str, Any]]:
    """Split a value into a tree and its tensors. `name` is asked once for each."""
    tensors: dict[str, Any] = {}

    def describe(part: Any, route: Route) -> Tree:
        if hasattr(part, "shape") and hasattr(part, "dtype") and not isinstance(part, Mapping):
            label = name(route, part)
            while label in tensors:
                label += "_"
            tensors[label] = part
            return {"kind": "tensor", "name": label}
        if part is None or isinstance(part, bool | int | float | str):
            return {"kind": "constant", "value": part}
        kind, items = _open(part, route)
        tree = {"kind": kind, "items": [[k, describe(item, (*route, k))] for k, item in items]}
        if dataclasses.is_dataclass(part) or hasattr(part, "_fields"):
            tree["class"] = [type(part).__module__, type(part).__qualname__]
        return tree

    return describe(value, ()), tensors


def _open(part: Any, route: Route) -> tuple[str, list[tuple[Any, Any]]]:
    if isinstance(part, Mapping):
        return "dict", [(k if isinstance(k, int) else str(k), item) for k, item in part.items()]
    if dataclasses.is_dataclass(part):
        return "dict", [(f.name, getattr(part, f.name)) for f in dataclasses.fields(part)]
    if isinstance(part, tuple | list):
        keys = getattr(part, "_fields", range(len(part)))
        return "list" if isinstance(part, list) else "tuple", list(zip(keys, part, strict=True))
    raise InputError(
        f"{dotted(route) or 'The value'!r} is a {type(part).__name__}, and an engine takes and "
        "gives only tensors, in tuples, lists, dicts or dataclasses. Wrap the model in one that "
        "leaves it out."
    )


def dotted(route: Route, _: Any = None) -> str:
    return ".".join(map(str, route))


def tensors_in(value: Any) -> list[Any]:
    return list(flatten(value, dotted)[1].values())


def rebuild(tree: Tree, tensors: Mapping[str, Any]) -> Any:
    if tree["kind"] == "tensor":
        return tensors[tree["name"]]
    if tree["kind"] == "constant":
        return tree["value"]
    items = {key: rebuild(part, tensors) for key, part in tree["items"]}
    if record := _record_class(tree):
        return record(**items)
    if tree["kind"] == "dict":
        return Record(items) if "class" in tree else items
    return list(items.values()) if tree["kind"] == "list" else tuple(items.values())


def refill(tree: Tree, example: Any, tensors: Mapping[str, Any]) -> Any:
    """Do as `rebuild` does, with the classes of the example that the tree describes.

    No `__post_init__` runs, as the example's fields have been through it already.
    """
    if "items" not in tree:
        return rebuild(tree, tensors)
    parts = zip(tree["items"], _open(example, ())[1], strict=True)
    items = {key: refill(part, own, tensors) for (key, part), (_, own) in parts}
    if isinstance(example, Mapping):
        return type(example)(**items) if dataclasses.is_dataclass(example) else items
    if dataclasses.is_dataclass(example):
        record: Any = object.__new__(type(example))
        for key, item in items.items():
            object.__setattr__(record, key, item)
        return record
    if hasattr(example, "_fields"):
        return type(example)(**items)
    return list(items.values()) if tree["kind"] == "list" else tuple(items.values())


def _record_class(tree: Tree) -> Any:
    """Find an output record's class. A tree may come from a file, so nothing is imported.

    Only named tuples count, and dataclasses that are dicts or run no code of their own.
    """
    module, name = tree.get("class", ("", ""))
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if not isinstance(found, type):
        return None
    if dataclasses.is_dataclass(found):
        return found if issubclass(found, dict) or not hasattr(found, "__post_init__") else None
    return found if issubclass(found, tuple) and hasattr(found, "_fields") else None


class Record(dict[str, Any]):
    """Stands in for a dataclass that is not imported here. Read it by key, attribute or index."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else list(self.values())[key]


def leaves(tree: Tree, route: Route = ()) -> Iterator[tuple[Route, Tree]]:
    if "items" not in tree:
        yield route, tree
    for key, part in tree.get("items", ()):
        yield from leaves(part, (*route, key))


def is_tree(tree: Any, depth: int = 32) -> bool:
    if not isinstance(tree, dict) or not depth:
        return False
    if tree.get("kind") in ("tensor", "constant"):
        leaf = isinstance(tree.get("name"), str) if tree["kind"] == "tensor" else "value" in tree
        return leaf and "items" not in tree
    record, items = tree.get("class", ["", ""]), tree.get("items")
    return (
        tree.get("kind") in ("tuple", "list", "dict")
        and isinstance(record, list)
        and [type(part) for part in record] == [str, str]
        and isinstance(items, list)
        and all(isinstance(item, list) and len(item) == 2 for item in items)
        and all(isinstance(key, int | str) and is_tree(part, depth - 1) for key, part in items)
    )
