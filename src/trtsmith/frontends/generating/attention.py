"""A step's attention, written so that TensorRT reads the cache once and where it lies."""

from typing import Any

import torch


class PlainAttention(torch.overrides.TorchFunctionMode):
    """The exporter's own form scales, and so copies, all keys.

    TensorRT-RTX makes one kernel of this one, which also takes in the repeating of grouped heads.
    """

    def __init__(self, cached_heads: int) -> None:
        super().__init__()
        self._cached_heads = cached_heads

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        how = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention and len(args) == 3:
            (query, keys, values), mask = args, how.get("attn_mask")
            is_plain = not (how.get("dropout_p") or how.get("is_causal"))
            if is_plain and (mask is None or mask.is_floating_point()):
                keys, values = (_repeated(each, query.shape[1]) for each in (keys, values))
                if (heads := query.shape[1]) != self._cached_heads:
                    # It changes nothing. Without it, RTX repeats the heads in a copy of the cache
                    # if the query has rotary positions.
                    query = query.index_select(1, torch.arange(heads, device=query.device))
                scale = query.shape[-1] ** -0.5 if how.get("scale") is None else how["scale"]
                scores = (query * scale) @ keys.transpose(-1, -2)
                return (scores if mask is None else scores + mask).softmax(-1) @ values
        return func(*args, **how)


def _repeated(held: torch.Tensor, heads: int) -> torch.Tensor:
    if held.shape[1] == heads:
        return held
    return held[:, :, None].expand(-1, -1, heads // held.shape[1], -1, -1).flatten(1, 2)
