"""Puts back all that a run changes in the target, so that each run starts alike."""

import collections
import operator
from typing import Any

import numpy as np
import torch

from trtsmith.errors import InputError
from trtsmith.inplace.guards import seals
from trtsmith.inplace.guards.inventory import ABSENT, Inventory, content_of
from trtsmith.inplace.replacing import Replacement, own_fields

# Larger ones are not copied. A parameter that holds state is small.
_LARGEST_PARAMETER, _LARGEST_TENSOR = 1 << 18, 1 << 30


class Rollback:
    def __init__(self, inventory: Inventory) -> None:
        self._fields = [(each, own_fields(each)) for each in inventory.fields]
        self._containers = [(each, _contents(each)) for each in inventory.containers]
        self._slots = [(*slot, getattr(*slot, ABSENT)) for slot in inventory.slots]
        self._tensors = [_Saved(n, t) for n, t in inventory.tensors.items() if seals.is_plain(t)]
        self._arrays = [
            (each, each.copy(), content_of(each))
            for each in inventory.unsignalled.values()
            if isinstance(each, np.ndarray) and each.flags.writeable
            if each.nbytes <= _LARGEST_TENSOR
        ]

    def restore(self) -> None:
        for fields, own in self._fields:
            _restore_fields(fields, own)
        for container, start in self._containers:
            now = _contents(container)
            if len(now) != len(start) or not all(map(operator.is_, now, start)):
                _refill(container, start)
        for owner, name, value in self._slots:
            if value is not ABSENT and getattr(owner, name, ABSENT) is not value:
                object.__setattr__(owner, name, value)
        for array, values, content in self._arrays:
            if content_of(array) != content:
                array[...] = values
        if lost := [each.name for each in self._tensors if not each.restore()]:
            raise InputError(
                f"The run writes into {lost[0]!r}, which is too large to be put back. Give a run "
                "that only does inference."
            )


class _Saved:
    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self.name, self._tensor, self._alias = name, tensor, tensor.detach()
        self._wants_gradient = tensor.requires_grad
        self._lacks_gradient = tensor.is_leaf and tensor.grad is None
        is_weight = isinstance(tensor, torch.nn.Parameter)
        small = tensor.nbytes <= (_LARGEST_PARAMETER if is_weight else _LARGEST_TENSOR)
        self._values = tensor.detach().to("cpu", copy=True) if small else None
        # Hashing a large weight that has no seal would take longer than most runs.
        self._is_hashed = small or seals.seal_of(tensor) is not None
        self._digest = self._now()

    def _now(self) -> Any:
        if self._is_hashed:
            return seals.digest(self._tensor)
        return 0 if self._tensor.is_inference() else self._tensor._version

    def restore(self) -> bool:
        tensor, alias = self._tensor, self._alias
        if tensor.device != alias.device or not tensor.is_set_to(alias):
            tensor.data = alias
        if tensor.is_leaf and tensor.requires_grad != self._wants_gradient:
            with torch.inference_mode(tensor.is_inference()):
                tensor.requires_grad = self._wants_gradient
        if self._lacks_gradient and tensor.is_leaf:
            tensor.grad = None
        if (now := self._now()) == self._digest:
            return True
        if self._values is None:
            self._digest = now
            return False
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(self._values)
        return True


def _restore_fields(fields: dict[str, Any], start: dict[str, Any]) -> None:
    now = own_fields(fields)
    for key in now.keys() - start.keys():
        del fields[key]
    for key, value in start.items():
        if now.get(key, ABSENT) is not value and not isinstance(fields.get(key), Replacement):
            fields[key] = value


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    if isinstance(container, dict):
        base: Any = collections.OrderedDict if hasattr(container, "move_to_end") else dict
        base.clear(container)
        for key, value in zip(contents, contents[len(contents) // 2 :], strict=False):
            base.__setitem__(container, key, value)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)
