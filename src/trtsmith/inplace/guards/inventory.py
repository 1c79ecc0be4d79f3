"""All that can be reached from an object: its modules, tensors, containers and plain values."""

import argparse
import collections
import enum
import functools
import hashlib
import random
import re
import types
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from trtsmith.inplace.guards import code
from trtsmith.inplace.replacing import own_fields

ABSENT = object()
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.Size})
_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training"}
ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def content_of(value: Any) -> str:
    """Hash an array or a generator's state, which can change with no sign."""
    if not isinstance(value, np.ndarray):
        state = state_of(value)
        with np.printoptions(threshold=1 << 20):
            text = repr(state.tolist() if isinstance(state, torch.Tensor) else state)
        return hashlib.sha256(text.encode()).hexdigest()
    return f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"


class Inventory:
    """Each thing is named by the shortest way to it. Functions and classes are not entered."""

    # Of Python's own classes, only these are entered.
    _transparent: tuple[type, ...] = (
        types.SimpleNamespace,
        argparse.Namespace,
        collections.UserDict,
        collections.UserList,
        collections.ChainMap,
    )

    def __init__(self, root: Any) -> None:
        self.root = root
        self.values: dict[str, str] = {}  # By name, what stands there. Tensors are listed apart.
        self.modules: dict[str, torch.nn.Module] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self.unsignalled: dict[str, Any] = {}  # Arrays and generators.
        self.fields: list[Any] = []  # The `__dict__` of each object.
        self.containers: list[Any] = []
        self.slots: list[tuple[Any, str]] = []
        self.unknown: list[Any] = []  # What can be told apart only by its identity.
        self._seen: dict[int, tuple[str, Any]] = {}
        self._queue = collections.deque([("", root)])
        while self._queue:
            self._visit(*self._queue.popleft())

    def _add(self, owner: str, items: Iterable[tuple[Any, Any]]) -> None:
        self._queue.extend((f"{owner}.{key}" if owner else str(key), each) for key, each in items)

    def _note(self, name: str, text: str) -> None:
        self.values[name] = self.values.get(name, "") + text

    def _visit(self, name: str, value: Any) -> None:
        if type(value) in ATOMS or isinstance(value, enum.Enum | np.generic | torch.device):
            self._note(name, repr(value))
        elif isinstance(value, tuple):
            self._note(name, f"{type(value).__name__} of {len(value)}")
            self._add(name, enumerate(value))
        elif id(value) in self._seen:
            self._note(name, f"as {self._seen[id(value)][0]!r}")
        else:
            self._seen[id(value)] = name, value
            self._note(name, type(value).__qualname__)
            self._enter(name, value)

    def _enter(self, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors[name] = value
        elif isinstance(value, torch.nn.Module):
            self.modules[name] = value
            self._module(name, value)
        elif isinstance(value, np.ndarray) and value.dtype.hasobject:
            self._add(name, enumerate(value.flat))
        elif isinstance(value, (np.ndarray, *GENERATORS)):
            if not isinstance(value, random.SystemRandom):
                self.unsignalled[name] = value
        elif isinstance(value, dict | list | collections.deque):
            self.containers.append(value)
            self._add(name, items_of(value))
            self._attributes(name, value)
        elif isinstance(value, set | frozenset):
            self.containers += [value] if isinstance(value, set) else []
            self._note(name, ADDRESS.sub("", repr(sorted(map(repr, value)))))
        elif isinstance(value, _CODE):
            self._code(name, value)
        elif not self._attributes(name, value):
            self._opaque(name, value)

    def _module(self, name: str, module: torch.nn.Module) -> None:
        fields = own_fields(vars(module))
        self.fields.append(vars(module))
        if isinstance(module, torch.jit.ScriptModule):  # It keeps all in native code.
            self._add(name, (*module.named_parameters(), *module.named_buffers()))
            return
        for part in ("_modules", "_parameters", "_buffers"):
            self.containers.append(fields[part])
            self._add(name, fields[part].items())
        self._add(name, sorted(self._own_attributes(name, module, fields).items()))

    def _own_attributes(self, name: str, module: Any, fields: dict[str, Any]) -> dict[str, Any]:
        hooks = (fields.get(key) for key in _BOOKKEEPING if "hooks" in key)
        self.containers += (each for each in hooks if isinstance(each, dict))
        return plain_attributes(module, fields)

    def _attributes(self, name: str, value: Any) -> bool:
        """Enter an object, and tell whether that was possible."""
        kind = type(value)
        if code.is_pythons(kind.__module__) and not isinstance(value, self._transparent):
            return False
        holds_resources = hasattr(kind, "close") or hasattr(kind, "__del__")
        if holds_resources and value is not self.root and code.library_stamp(kind.__module__):
            return False  # Its attributes may be handles, which must never be put back.
        slots = slots_of(kind)
        self.slots += [(value, key) for key in slots]
        self._add(name, [(key, getattr(value, key, None)) for key in slots])
        if isinstance(fields := getattr(value, "__dict__", None), dict):
            self.fields.append(fields)
            self._add(name, sorted(fields.items(), key=lambda item: str(item[0])))
        return bool(slots) or isinstance(fields, dict)

    def _code(self, name: str, value: Any) -> None:
        """Meet a function, a class or a Python module."""

    def _opaque(self, name: str, value: Any) -> None:
        """Meet an object that shows no attributes."""


_CODE = (
    type,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    functools.partial,
    staticmethod,
    classmethod,
    property,
)


def slots_of(kind: type) -> list[str]:
    return [
        key
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for key, each in vars(base).items()
        if isinstance(each, types.MemberDescriptorType)
    ]


def plain_attributes(module: Any, fields: dict[str, Any]) -> dict[str, Any]:
    if isinstance(module, torch.fx.GraphModule):  # Its graph is in its code.
        return {k: v for k, v in fields.items() if k == "training" or torch.is_tensor(v)}
    return {key: value for key, value in fields.items() if key not in _BOOKKEEPING}


def items_of(container: Any) -> Iterable[tuple[Any, Any]]:
    if not isinstance(container, Mapping):
        return list(enumerate(container))
    return [
        (key if type(key) is str else ADDRESS.sub("", repr(key)), each)
        for key, each in container.items()
    ]
