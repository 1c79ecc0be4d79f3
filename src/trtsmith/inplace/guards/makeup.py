"""All that decides what a module computes: its weights, attributes, hooks and code."""

import collections
import configparser
import contextlib
import contextvars
import functools
import queue
import random
import threading
import types
import weakref
from typing import Any

import numpy as np
import torch
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from trtsmith.inplace.guards import code
from trtsmith.inplace.guards.inventory import ADDRESS, ATOMS, Inventory, items_of, plain_attributes
from trtsmith.inplace.guards.modes import RECORDING_HOOKS

_RECORDING_FLAG = "_output_capturing_hooks_installed"
_UNORDERED = "._use_default_values"  # A note of diffusers, in another order in each process.
_NEVER_IN_A_CALL = ("__init__", "__new__", "__init_subclass__", "__annotate_func__")
_HOLDERS = (list, dict, set, collections.deque, np.ndarray, torch.Tensor)
_SHARED_RANDOM = random.random.__self__  # type: ignore[attr-defined]


class _Pointer:
    """Shows as an attribute what a context variable or a weak reference points to."""

    def __init__(self, pointer: Any) -> None:
        self._read = pointer if isinstance(pointer, weakref.ref) else pointer.get

    @property
    def target(self) -> Any:
        try:
            return self._read()
        except LookupError:
            return None


class Makeup(Inventory):
    """The user's own functions are followed to their globals. A library's are taken as they are.

    The root's own hooks do not count, as they run around its `forward`.
    """

    _transparent = (
        *Inventory._transparent,
        configparser.RawConfigParser,
        queue.Queue,
        threading.Event,
        threading.local,
    )

    def __init__(self, root: torch.nn.Module) -> None:
        self.hooked: list[str] = []  # The layers that have hooks.
        self.globals: list[tuple[dict[str, Any], str]] = []
        self._classes: set[type] = set()
        self._names: dict[str, None] = {}  # Those in the user's code.
        self._spaces: list[types.ModuleType] = []  # The user's Python modules that it can reach.
        super().__init__(root)

    def _visit(self, name: str, value: Any) -> None:
        # Anyone may draw from Python's generator. A module that does so gets no engine.
        if not (name.endswith(_UNORDERED) or value is _SHARED_RANDOM):
            super()._visit(name, value)

    def _own_attributes(self, name: str, module: Any, fields: dict[str, Any]) -> dict[str, Any]:
        attributes = plain_attributes(module, fields)
        attributes.pop(_RECORDING_FLAG, None)
        self.slots.append((module, "__class__"))
        if isinstance(module, torch.fx.GraphModule):
            self.slots.append((module, "_code"))
            self._note(name, module.code)
        else:
            self._class(type(module))
        if module is self.root:
            return attributes
        tables = fields["_forward_pre_hooks"], fields["_forward_hooks"]
        self.containers += tables
        for hook in (hook for table in tables for hook in table.values()):
            if isinstance(hook, WeightNorm | SpectralNorm):  # It derives that weight in each call.
                attributes[hook.name] = hook
            elif getattr(hook, "__module__", None) != RECORDING_HOOKS:
                self.hooked.append(name)
                self._note(name, " with a hook")
        return attributes

    def _attributes(self, name: str, value: Any) -> bool:
        if entered := super()._attributes(name, value):
            self._class(type(value))
        if isinstance(value, threading.local):  # Each thread has another.
            self.slots.append((value, "__dict__"))
        return entered

    def _class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base in self._classes or base is torch.nn.Module or code.is_pythons(base.__module__):
                continue
            self._classes.add(base)
            name, stamp = f"<{base.__qualname__}>", code.library_stamp(base.__module__)
            self._note(name, str(stamp))
            self.fields.append(vars(base))
            for key, value in vars(base).items():
                if not _counts(key, value, of_a_library=bool(stamp)):
                    continue
                if stamp and isinstance(value, types.FunctionType) and _stamp_of(value):
                    self._note(f"{name}.{key}", _place_of(value))
                else:
                    self._add(name, [(key, value)])

    def _code(self, name: str, value: Any) -> None:
        if isinstance(value, type):
            self._note(name, value.__qualname__)
            self._class(value)
        elif isinstance(value, types.ModuleType):
            self._note(name, code.library_stamp(value.__name__) or value.__name__)
            self._space(value)
        elif isinstance(value, types.FunctionType):
            self._function(name, value)
        else:
            parts = ("__func__", "__self__", "func", "args", "keywords", "fget")
            self._add(name, [(key, getattr(value, key)) for key in parts if hasattr(value, key)])

    def _function(self, name: str, function: types.FunctionType) -> None:
        for key, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                self._add(name, [(key, cell.cell_contents)])
                self.slots.append((cell, "cell_contents"))
        if stamp := _stamp_of(function):
            self._note(name, f"{stamp} {_place_of(function)}")
            return
        self._note(name, code.instructions(function.__code__))
        self.slots += [(function, "__code__"), (function, "__defaults__")]
        self._add(name, [("defaults", (function.__defaults__, function.__kwdefaults__))])
        self.fields.append(vars(function))
        self._add(name, vars(function).items())
        names = code.names_in(function.__code__)
        self._globals(name, function.__globals__, names)
        new = [each for each in names if each not in self._names]
        self._names.update(dict.fromkeys(new))
        for space in self._spaces:
            self._globals(f"<{space.__name__}>", vars(space), new)
        for space in code.imported_by(function):
            self._space(space)

    def _space(self, space: types.ModuleType) -> None:
        """Any of the user's functions may read it, as in `settings.SCALE`."""
        if space not in self._spaces and not code.library_stamp(space.__name__):
            self._spaces.append(space)
            self._globals(f"<{space.__name__}>", vars(space), list(self._names))

    def _globals(self, owner: str, space: dict[str, Any], names: list[str]) -> None:
        found = [(key, space[key]) for key in names if key in space]
        self.globals += [(space, key) for key, _ in found]
        self._add(owner, found)

    def _opaque(self, name: str, value: Any) -> None:
        if isinstance(value, functools._lru_cache_wrapper | functools.cached_property):
            self._add(name, [("func", getattr(value, "__wrapped__", None) or value.func)])  # type: ignore[union-attr]
        elif isinstance(value, contextvars.ContextVar | weakref.ref):
            self.slots.append((pointer := _Pointer(value), "target"))
            self._add(name, [("target", pointer.target)])
        elif isinstance(value, types.MappingProxyType):
            self.containers.append(value)
            self._add(name, items_of(value))
        elif isinstance(value, types.BuiltinMethodType) and isinstance(value.__self__, _HOLDERS):
            self._note(name, value.__name__)
            self._add(name, [("__self__", value.__self__)])
        else:
            self._note(name, ADDRESS.sub("", text := repr(value)))
            if ADDRESS.search(text):
                self.unknown.append(value)


def _counts(key: str, value: Any, of_a_library: bool) -> bool:
    """Tell whether a class's attribute may bear on a call. Libraries keep private caches there."""
    if isinstance(value, types.FunctionType):
        return key not in _NEVER_IN_A_CALL
    if of_a_library:
        return not key.startswith("_") and type(value) in ATOMS
    return not (key.startswith(("__", "_abc_")) or key.endswith("_cached_value"))


def _stamp_of(function: types.FunctionType) -> str | None:
    """Go by its globals, as a wrapper takes the `__module__` of what it wraps."""
    return code.library_stamp(function.__globals__.get("__name__"))


def _place_of(function: types.FunctionType) -> str:
    return f"{function.__qualname__} {function.__code__.co_firstlineno}"
