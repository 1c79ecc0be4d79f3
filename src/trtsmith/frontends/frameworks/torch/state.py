"""All that a PyTorch module holds: its buffers, and whatever its attributes lead to."""

import collections
import contextlib
import copy
import sys
import types
from collections.abc import Collection, Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree

from trtsmith.frontends.frameworks.state import Carrier, State, checksum
from trtsmith.frontends.frameworks.torch.carrier import ModuleCarrier, Place, Route
from trtsmith.frontends.frameworks.torch.widening import NARROW

_DEPTH, _MOST_ITEMS = 4, 1000
_MUTABLE = dict, list, collections.deque
_WEIGHT_PARTS = "g", "orig"  # Hooks compute `weight` from `weight_g` or `weight_orig` in each call.
_OWN_FIELDS = frozenset(vars(torch.nn.Module()))


class ModuleState(State):
    repeats_randomness = True

    def __init__(self, module: torch.nn.Module, device: torch.device) -> None:
        self._module, self._gpus = module, [device] if device.type == "cuda" else []
        self._routes: dict[str, Route] = {}
        parts = self._parts()
        values = list(parts.values())
        holders = [each for layer in module.modules() for each in (vars(layer), layer._buffers)]
        mutable = (h for h in (*holders, *map(_contents, values)) if isinstance(h, _MUTABLE))
        self._containers = [(each, _items(each)) for each in mutable]
        self._arrays = {
            n: (v, copy.deepcopy(_detached(v))) for n, v in parts.items() if _is_array(v)
        }
        self._versions = {n: _version(v) for n, v in parts.items() if _is_tensor(v)}

    def _parts(self) -> dict[str, Any]:
        parts, seen = dict[str, Any](), set[int]()

        def add(route: Route, value: Any) -> None:
            name = ".".join(map(str, route)).lstrip(".")
            parts[name], self._routes[name], inner = value, route, _contents(value)
            if (
                inner
                and len(route) < 2 + _DEPTH
                and id(inner) not in seen
                and len(inner) <= _MOST_ITEMS
            ):
                seen.add(id(inner))
                for key, item in _items(inner).items():
                    add((*route, key), item)

        for prefix, layer in self._module.named_modules():
            for key, value in (*layer.named_buffers(recurse=False), *_attributes(layer).items()):
                add((prefix, key), value)
        return parts

    def now(self) -> dict[str, Hashable]:
        found = {name: _fingerprint(value) for name, value in self._parts().items()}
        weights = self._module.named_parameters()
        return found | {name: _total(weight) for name, weight in weights}

    def restore(self) -> None:
        for holder, start in self._containers:
            now = _items(holder)
            changed = [key for key in start if key not in now or now[key] is not start[key]]
            if isinstance(holder, dict):
                for key in now.keys() - start.keys():
                    del holder[key]
                for key in changed:
                    holder[key] = start[key]
            elif changed or len(now) != len(start):
                holder.clear()
                holder.extend(start.values())
        for array, start in self._arrays.values():
            if _fingerprint(array) != _fingerprint(start):
                _assign(array, start)

    def has_written(self) -> bool:
        return bool(self._written(self._parts()))

    def _written(self, parts: dict[str, Any]) -> list[str]:
        """Name the tensors that were assigned or written, even if with the values that they had."""

        def is_written(name: str, now: torch.Tensor) -> bool:
            if name not in self._versions:
                return True
            tensor, start = self._arrays[name]
            moved = now is not tensor or _version(now) != self._versions[name]
            return moved or _fingerprint(now) != _fingerprint(start)

        def may_be_state(name: str) -> bool:
            layer, key = self._module.get_submodule(self._routes[name][0]), self._routes[name][1]
            is_weight = any(f"{key}_{end}" in layer._parameters for end in _WEIGHT_PARTS)
            return not is_weight and not isinstance(layer, torch.jit.ScriptModule)

        return [
            n for n, v in parts.items() if _is_tensor(v) and is_written(n, v) and may_be_state(n)
        ]

    def carrier(self, moving: Collection[str]) -> Carrier:
        """A tensor that the model did not have at first, in that shape, is tried from zeros."""
        parts, start, places = self._parts(), dict[str, np.ndarray](), list[Place]()
        written = [n for n in self._written(parts) if n in moving or self._had(n, parts[n])]
        for name, value in parts.items():  # Each comes before what it holds.
            if not any(_within(each, name) and each not in start for each in written):
                continue
            tensors, nesting = _pytree.tree_flatten(value)
            names = [n for n, each in parts.items() if _within(n, name) and _is_tensor(each)]
            if [*map(id, tensors)] == [id(parts[n]) for n in names]:
                places.append(Place(name, self._routes[name], nesting, tuple(names)))
                start |= {n: self._first_value(n, parts[n]) for n in names}
        return ModuleCarrier(start, places, _contents)

    def _had(self, name: str, now: torch.Tensor) -> bool:
        return name in self._versions and self._arrays[name][1].shape == now.shape

    def _first_value(self, name: str, now: torch.Tensor) -> np.ndarray:
        first = self._arrays[name][1] if self._had(name, now) else torch.zeros_like(now)
        dtype = torch.float32 if now.dtype in NARROW else now.dtype
        return first.to("cpu", dtype).numpy().copy()

    @contextlib.contextmanager
    def same_randomness(self) -> Iterator[None]:
        with torch.random.fork_rng(self._gpus):
            yield


def _attributes(layer: Any) -> dict[str, Any]:
    if isinstance(layer, torch.jit.ScriptModule):
        names = layer._concrete_type.get_attributes() if hasattr(layer, "_concrete_type") else ()
        found = {name: getattr(layer, name, None) for name in names}
        return {name: value for name, value in found.items() if not torch.is_tensor(value)}
    shared = {k: v for k, v in vars(type(layer)).items() if not (callable(v) or k.startswith("__"))}
    return shared | {key: value for key, value in vars(layer).items() if key not in _OWN_FIELDS}


def _items(holder: Any) -> dict[Any, Any]:
    return dict(holder.items() if hasattr(holder, "items") else enumerate(holder))


def _contents(value: Any) -> Any:
    """Return what a container or a plain object holds. Layers are visited by themselves."""
    if isinstance(value, dict | list | tuple | collections.deque):
        return value
    is_pythons = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    if isinstance(value, torch.nn.Module | type) or _is_array(value):
        return None
    return (
        getattr(value, "__dict__", None)
        if not is_pythons or isinstance(value, types.SimpleNamespace)
        else None
    )


def _is_array(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        is_plain = value.layout == torch.strided and not (value.is_quantized or value.is_meta)
        return is_plain and not isinstance(value, torch.nn.Parameter)
    return isinstance(value, np.ndarray) and not value.dtype.hasobject


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and _is_array(value) and not value.is_complex()


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _within(name: str, outer: str) -> bool:
    return f"{name}.".startswith(f"{outer}.")


def _detached(array: Any) -> Any:
    return array.detach() if isinstance(array, torch.Tensor) else array


def _assign(array: Any, value: Any) -> None:
    if isinstance(array, torch.Tensor):
        array.data = value.to(array.dtype, copy=True)
    else:
        array[...] = value


def _total(weight: torch.Tensor) -> Hashable:
    """Weights are too many to hash."""
    return None if torch.nn.parameter.is_lazy(weight) else repr(weight.detach().sum().item())


def _fingerprint(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor) and _is_array(value):
        return value.shape, checksum(
            value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        )
    if _is_array(value):
        return checksum(value)
    if isinstance(value, bool | int | float | str | np.generic | None):
        return repr(value)
    return len(value) if isinstance(value, dict | list | set | collections.deque) else None
