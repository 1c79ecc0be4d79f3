"""A key-value cache of transformers, as tensors that go into a model and come out of it."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from trtsmith.core.tensors import MASK, PAST, PRESENT
from trtsmith.errors import InputError
from trtsmith.frontends.frameworks.calling import Calling

Tensors = dict[str, torch.Tensor]
Method = Callable[..., Any]

PARAMETERS = ("cache", PAST)  # Versions of transformers differ in what they call it.


def is_cache(value: Any) -> bool:
    utilities = sys.modules.get("transformers.cache_utils")
    return utilities is not None and isinstance(value, utilities.Cache)


class KeyValueCache:
    """Calls a model as a step of `generate` does.

    The mask comes in two parts, for the past tokens and the new ones, so that no input's length
    depends on those of the others.
    """

    def __init__(self, calling: Calling) -> None:
        parameter = next((name for name in PARAMETERS if calling.takes(name)), None)
        if parameter is None or "transformers" not in sys.modules:
            raise InputError("It takes no Cache of transformers.")
        self._calling, self._parameter = calling, parameter
        self.names = parameter, parameter  # As an argument, and among the last call's results.

    def call(self, module: Method, tensors: Tensors) -> dict[str, Any]:
        """Return the model's results, with the cache's tensors under the key `present`."""
        own = {name: each for name, each in tensors.items() if not name.startswith(f"{PAST}.")}
        cache = _filled(tensors)
        more: dict[str, Any] = {self._parameter: cache}
        if self._calling.takes("use_cache"):
            more["use_cache"] = True
        if (mask := own.get(MASK)) is not None:
            if (past := tensors.get(f"{PAST}.mask")) is not None:
                more[MASK] = torch.cat([past, mask], 1)
            if self._calling.takes("position_ids") and "position_ids" not in own:
                more["position_ids"] = _positions(mask, past)
        result = self._calling.call(module, own, **more)
        if not isinstance(result, Mapping):
            raise InputError("It must return a dict, or an output class of transformers.")
        layers = enumerate(iter(cache))
        present: dict[Any, Any] = {i: {"key": each[0], "value": each[1]} for i, each in layers}
        if mask is not None:
            present["mask"] = more.get(MASK, mask)
        key = next((key for key, value in result.items() if is_cache(value)), self._parameter)
        self.names = self._parameter, key
        return {name: value for name, value in result.items() if name != key} | {PRESENT: present}


def _filled(tensors: Tensors) -> Any:
    """Make a cache that keeps every token. A model with a sliding window masks the old ones."""
    from transformers import DynamicCache

    cache, layer = DynamicCache(), 0
    while (keys := tensors.get(f"{PAST}.{layer}.key")) is not None and keys.shape[2] > 0:
        cache.update(keys, tensors[f"{PAST}.{layer}.value"], layer)
        layer += 1
    return cache


def _positions(mask: torch.Tensor, past: torch.Tensor | None) -> torch.Tensor:
    """Count the tokens that are no padding, as `generate` does. Padding keeps its own place."""
    counted, places = mask.long().cumsum(1) - 1, torch.arange(mask.shape[1], device=mask.device)
    among_new = torch.where(mask != 0, counted, places)
    return among_new if past is None else among_new + past.long().sum(1, keepdim=True)
