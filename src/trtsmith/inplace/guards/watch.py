"""A module as it is now, and a quick test of whether it still is."""

import hashlib
import itertools
import operator
from collections.abc import Mapping
from typing import Any

import torch

from trtsmith.inplace.guards import seals
from trtsmith.inplace.guards.inventory import ABSENT, content_of
from trtsmith.inplace.guards.makeup import Makeup
from trtsmith.inplace.results import label

_chain, _is = itertools.chain.from_iterable, operator.is_
_renewed, _requires_grad = operator.attrgetter("renewed"), operator.attrgetter("requires_grad")


class Watch:
    """It never changes. Where `holds` fails, a new one may well have the same `state`."""

    def __init__(self, module: torch.nn.Module) -> None:
        found = Makeup(module)
        self.obstacle = _obstacle(found)
        self.tensors = [each for each in found.tensors.values() if seals.is_plain(each)]
        self._watch_objects(found)
        self._watch_tensors()
        self._arrays = list(found.unsignalled.values())
        self._contents = list(map(content_of, self._arrays))
        self.values = found.values | dict(zip(found.unsignalled, self._contents, strict=True))
        for name, tensor in found.tensors.items():
            if seals.is_plain(tensor):
                self.values[name] = f"{tensor.device.type} {seals.digest(tensor)}"
        self.digest = hashlib.sha256(ascii(self.values).encode()).hexdigest()  # In any process.
        self.state = self.digest, *map(id, found.unknown)

    def _watch_objects(self, found: Makeup) -> None:
        self._sized = [*found.fields, *found.containers]
        self._sizes = list(map(len, self._sized))
        # These are live. An empty container needs none, as its size would show a change.
        self._views = [each.values() for each in found.fields if each]
        for each in filter(None, found.containers):
            self._views += (each, each.values()) if isinstance(each, Mapping) else (each,)
        self._slots = [*zip(*found.slots, strict=True)] or [(), ()]
        self._globals = [*zip(*found.globals, strict=True)] or [(), ()]
        self._objects = list(self._objects_now())

    def _objects_now(self) -> Any:
        return itertools.chain(
            _chain(self._views),
            map(getattr, *self._slots, itertools.repeat(ABSENT)),
            map(dict.get, *self._globals),
        )

    def _watch_tensors(self) -> None:
        sealed = [(each, seals.seal_of(each)) for each in self.tensors]
        self._sealed = [each for each, seal in sealed if seal]
        self._seals = [seal for _, seal in sealed if seal]
        self._aliases = [each.detach() for each in self._sealed]  # `.data = x` leaves these behind.
        self._unsealed = [each for each, seal in sealed if not seal]
        self._copies = [each.detach().clone() for each in self._unsealed]

    def holds(self) -> bool:
        """Each call asks this, so all its loops run in C."""
        try:
            return (
                list(map(len, self._sized)) == self._sizes
                and all(map(_is, self._objects_now(), self._objects))
                and all(map(seals.is_marked, self._sealed))
                and not any(map(_renewed, self._seals))
                and all(map(torch.Tensor.is_set_to, self._sealed, self._aliases))
                and all(map(seals.same_bits, self._unsealed, self._copies))
                and list(map(content_of, self._arrays)) == self._contents
            )
        except (RuntimeError, ValueError):  # A tensor has moved, or another thread is at work.
            return False

    def wants_gradients(self) -> bool:
        return any(map(_requires_grad, self.tensors))


def first_change(before: Mapping[str, str], after: Mapping[str, str]) -> str:
    """Name something that differs between the `values` of two watches."""
    names = (name for name in {**before, **after} if before.get(name) != after.get(name))
    return min(names, key=lambda name: "<" in name, default="an attribute")  # Classes come last.


def _obstacle(found: Makeup) -> str | None:
    """Say why no engine could stand for the module, whatever its calls are."""
    layers = set(found.root.modules())
    for name, module in found.modules.items():
        if isinstance(module, torch.jit.ScriptModule):
            return f"{label(name)!r} is TorchScript, whose attributes cannot be watched."
        if module.training and module in layers:
            return f"{f'Its layer {name!r}' if name else 'It'} is in training mode. Call eval()."
    if found.hooked:
        return f"Its layer {found.hooked[0]!r} has a hook, which an engine would not call."
    for name, tensor in found.tensors.items():
        if not seals.is_plain(tensor):
            return f"{name!r} is no plain tensor with values: it is quantized, sparse or offloaded."
    return None
