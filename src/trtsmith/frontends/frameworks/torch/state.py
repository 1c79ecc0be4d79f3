"""All that a PyTorch module holds: its buffers, and whatever its attributes lead to."""

import collections
import contextlib
import copy
import sys
import types
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch

from trtsmith.frontends.frameworks.state import State, checksum

_DEPTH, _MOST_ITEMS = 4, 1000
_MUTABLE = dict, list, collections.deque
_OWN_FIELDS = frozenset(vars(torch.nn.Module()))


class ModuleState(State):
    repeats_randomness = True

    def __init__(self, module: torch.nn.Module, device: torch.device) -> None:
        self._module, self._gpus = module, [device] if device.type == "cuda" else []
        values = list(self._parts().values())
        holders = [each for layer in module.modules() for each in (vars(layer), layer._buffers)]
        mutable = (h for h in (*holders, *map(_contents, values)) if isinstance(h, _MUTABLE))
        self._containers = [(each, _items(each)) for each in mutable]
        self._arrays = [(v, copy.deepcopy(_detached(v))) for v in values if _is_array(v)]

    def _parts(self) -> dict[str, Any]:
        parts, seen = dict[str, Any](), set[int]()

        def add(name: str, value: Any, depth: int = 0) -> None:
            parts[name], inner = value, _contents(value)
            if inner and depth < _DEPTH and id(inner) not in seen and len(inner) <= _MOST_ITEMS:
                seen.add(id(inner))
                for key, item in _items(inner).items():
                    add(f"{name}.{key}", item, depth + 1)

        for prefix, layer in self._module.named_modules():
            for key, value in (*layer.named_buffers(recurse=False), *_attributes(layer).items()):
                add(f"{prefix}.{key}".lstrip("."), value)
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
        for array, start in self._arrays:
            if _fingerprint(array) != _fingerprint(start):
                _assign(array, start)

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
