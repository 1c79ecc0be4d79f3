"""Adaptive pooling, with its windows computed from the input's shape."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from trtsmith.frontends.frameworks.torch.substitutes import Function, is_fixed

DESCRIPTION = "Adaptive pooling takes its windows from the input's shape."


def _targets(rank: int, x: torch.Tensor, sizes: Any) -> dict[int, Any]:
    """Give the size that each pooled axis gets, last axis first."""
    sizes = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    sizes *= rank // len(sizes)
    return {x.ndim - 1 - i: size for i, size in enumerate(reversed(sizes)) if size is not None}


def _windows(x: torch.Tensor, axis: int, count: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return where each window starts and ends, as columns."""
    length, steps = x.shape[axis], torch.arange(count, device=x.device)[:, None]
    starts = torch.div(steps * length, count, rounding_mode="trunc")
    return starts, torch.div((steps + 1) * length + count - 1, count, rounding_mode="trunc")


def _divides(count: Any, length: Any) -> bool:
    return is_fixed(count) and (count == 1 or (is_fixed(length) and length % count == 0))


def _average(rank: int, input: torch.Tensor, output_size: Any) -> Any:
    x, targets = input, _targets(rank, input, output_size)
    whole = [is_fixed(count) and count == 1 for count in targets.values()]
    if (all(whole) and len(whole) == rank) or (
        all(map(is_fixed, x.shape[-rank:]))
        and all(_divides(count, x.shape[axis]) for axis, count in targets.items())
    ):
        return NotImplemented
    for axis, count in targets.items():
        starts, ends = _windows(x, axis, count)
        places = torch.arange(x.shape[axis], device=x.device)
        shares = ((places >= starts) & (places < ends)).to(x.dtype) / (ends - starts).to(x.dtype)
        x = (x.transpose(axis, -1) @ shares.T).transpose(axis, -1)
    return x


def _largest(rank: int, input: torch.Tensor, output_size: Any, return_indices: bool = True) -> Any:
    """Pool by the maximum. The operator itself, unlike its wrappers, always gives the indices."""
    x, area = input, input.shape[-rank:]
    if return_indices:
        places = torch.arange(math.prod(area), device=x.device).reshape(area).expand_as(x)
    for axis, count in _targets(rank, x, output_size).items():
        length = x.shape[axis]
        if _divides(count, length) and not return_indices:
            x = x.reshape(*x.shape[:axis], count, -1, *x.shape[axis + 1 :]).amax(axis + 1)
            continue
        starts, ends = _windows(x, axis, count)
        widest = (length + count - 1) // count + (0 if _divides(count, length) else 1)
        members = torch.minimum(starts + torch.arange(widest, device=x.device), ends - 1)
        chosen = (*[slice(None)] * axis, members)
        if return_indices:
            best = x[chosen].argmax(axis + 1, keepdim=True)
            places = places[chosen].gather(axis + 1, best).squeeze(axis + 1)
        x = x[chosen].amax(axis + 1)
    return (x, places) if return_indices else x


def _by_area(
    input: torch.Tensor, size: Any = None, scale_factor: Any = None, mode: str = "", **_: Any
) -> Any:
    if mode != "area":
        return NotImplemented
    if size is None:
        lengths = input.shape[2:]
        scales = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor]
        size = list(map(_scaled, lengths, list(scales) * (len(lengths) // len(scales))))
    return _average(input.ndim - 2, input, size)


def _scaled(length: Any, scale: float) -> Any:
    scaled = length * scale
    return scaled.long() if isinstance(scaled, torch.Tensor) else torch.sym_int(scaled)


FORMS: dict[str, Function] = {"aten::interpolate": _by_area} | {
    f"aten::{name.format(rank)}": functools.partial(form, rank)
    for rank in (1, 2, 3)
    for name, form in {
        "adaptive_avg_pool{}d": _average,
        "_adaptive_avg_pool{}d": _average,
        "adaptive_max_pool{}d": _largest,
        "adaptive_max_pool{}d_with_indices": _largest,
    }.items()
}
