"""A Cache of transformers as an engine's inputs, and the engine's outputs as a Cache again."""

from typing import Any

import torch

from trtsmith.core.tensors import MASK, PAST
from trtsmith.errors import InputError


def with_cache(tensors: dict[str, Any], cache: Any) -> dict[str, Any]:
    """Add the cache's tensors, and divide a mask of all tokens between the past and the new."""
    if cache is None or not (length := cache.get_seq_length()):
        return tensors
    inputs = dict(tensors)
    for index, (keys, values, *_) in enumerate(iter(cache)):
        if keys.shape[2] != length:
            raise InputError(
                "The engine needs a cache that holds exactly the past tokens. Pass the one that "
                "it returned, or an empty DynamicCache()."
            )
        inputs |= {f"{PAST}.{index}.key": keys, f"{PAST}.{index}.value": values}
    if (mask := tensors.get(MASK)) is not None:
        inputs |= {f"{PAST}.mask": mask[:, :length], MASK: mask[:, length:]}
    return inputs


def extended(cache: Any, present: dict[Any, dict[str, torch.Tensor]]) -> Any:
    """Add the new tokens to the caller's cache, as the model would, or to a new one."""
    from transformers import DynamicCache

    cache = DynamicCache() if cache is None else cache
    length = cache.get_seq_length()
    for index, layer in present.items():
        if isinstance(index, int):
            cache.update(layer["key"][:, :, length:], layer["value"][:, :, length:], index)
    return cache
