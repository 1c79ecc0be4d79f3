"""Medians and k-th values, by sorting; and places in a sorted row, by counting."""

from typing import Any

import torch

from trtsmith.frontends.frameworks.torch.substitutes import Function

DESCRIPTION = (
    "Medians and k-th values are found by sorting, and searchsorted compares every value with "
    "every boundary. Among equal values, another index may be chosen."
)


def _kth(input: torch.Tensor, k: Any, dim: int = -1, keepdim: bool = False) -> Any:
    ranked = input.topk(k, dim, largest=False)
    picked = [each.select(dim, -1) for each in ranked]
    return torch.return_types.kthvalue(
        [each.unsqueeze(dim) if keepdim else each for each in picked]
    )


def _median(input: torch.Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Give the lower median, or NaN if there is one among the values."""
    if dim is None:
        return _median(input.reshape(1, -1), 1).values[0]
    values, places = _kth(input, (input.shape[dim] + 1) // 2, dim, keepdim)
    if input.is_floating_point():
        values = torch.where(input.isnan().any(dim, keepdim), torch.nan, values)
    return torch.return_types.median((values, places))


def _search(
    sorted_sequence: torch.Tensor,
    input: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Any = None,  # A count needs no order.
) -> torch.Tensor:
    bounds = sorted_sequence if sorted_sequence.ndim == 1 else sorted_sequence[..., None, :]
    values = input[..., None] if isinstance(input, torch.Tensor) else input
    above = bounds > values if right or side == "right" else bounds >= values
    return (~above).sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


FORMS: dict[str, Function] = {
    "aten::kthvalue": _kth,
    "aten::median": _median,
    "aten::searchsorted": _search,
}
