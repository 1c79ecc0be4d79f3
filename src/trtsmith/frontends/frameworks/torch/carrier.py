"""Puts a call's state into a PyTorch module, and takes the new state out."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree

from trtsmith.frontends.frameworks.state import Arrays, Carrier

Route = tuple[Any, ...]  # A layer's name, its attribute, and the keys from there on.


class Place(NamedTuple):
    """A tensor, or a tuple, list or dict of nothing but tensors."""

    name: str
    route: Route
    nesting: Any
    tensors: tuple[str, ...]


class ModuleCarrier(Carrier):
    def __init__(
        self, start: Arrays, places: Sequence[Place], contents: Callable[[Any], Any]
    ) -> None:
        self.start, self._places, self._contents = start, places, contents

    def covers(self, name: str) -> bool:
        return any(f"{name}.".startswith(f"{place.name}.") for place in self._places)

    @contextlib.contextmanager
    def holding(self, model: Any, state: dict[str, Any]) -> Iterator[dict[str, Any]]:
        after: dict[str, Any] = {}
        with contextlib.ExitStack() as stack:
            for place in self._places:
                for holder, key in self._way(model, place.route):
                    if isinstance(holder, dict) and key not in holder:
                        stack.callback(holder.pop, key, None)
                    elif not isinstance(holder, tuple):
                        stack.callback(holder.__setitem__, key, holder[key])
                copies = [state[name].clone() for name in place.tensors]
                holder[key] = _pytree.tree_unflatten(copies, place.nesting)
            yield after
            for place in self._places:
                *_, (holder, key) = self._way(model, place.route)
                tensors = _pytree.tree_leaves(holder[key])
                if len(tensors) == len(place.tensors) and all(map(torch.is_tensor, tensors)):
                    after |= zip(place.tensors, tensors, strict=True)

    def _way(self, model: torch.nn.Module, route: Route) -> Iterator[tuple[Any, Any]]:
        """Yield each container on the way, with the key of the next."""
        layer, key = model.get_submodule(route[0]), route[1]
        holder = layer._buffers if key in layer._buffers else vars(layer)
        yield holder, key
        for depth, inner in enumerate(route[2:]):
            holder = self._contents(holder[key] if depth else getattr(layer, key))
            yield holder, (key := inner)
