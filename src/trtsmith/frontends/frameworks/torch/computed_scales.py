"""`interpolate` by a factor that is computed from sizes. PyTorch's own takes only constants."""

from collections.abc import Sequence
from typing import Any

import torch

from trtsmith.frontends.frameworks.torch.substitutes import Function

_SLACK = 1e-3  # A graph computes sizes in FP32, where a whole product may fall just short.
_CUBIC = -0.75


def interpolate(
    real: Function,
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    sides = input.shape[2:]
    scales = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * len(sides)
    if not any(isinstance(each, torch.SymInt | torch.SymFloat) for each in scales):
        return NotImplemented
    whole = all(isinstance(each, int | torch.SymInt) for each in scales)
    by_size = whole or recompute_scale_factor or align_corners or mode == "area"
    if not by_size and (antialias or mode.startswith("nearest")):
        return NotImplemented  # A last digit of the factor may decide which pixel is taken.
    sizes = [whole_part(side * scale) for side, scale in zip(sides, scales, strict=True)]
    if by_size:
        return real(input, sizes, None, mode, align_corners, None, antialias)
    for axis, (length, scale) in enumerate(zip(sizes, scales, strict=True), 2):
        input = _resampled(input, axis, length, scale, mode == "bicubic")
    return input


def whole_part(size: Any) -> Any:
    """Do as `int` does."""
    if not isinstance(size, torch.SymFloat):
        return torch.sym_int(size)
    length = torch.sym_int(size + _SLACK)
    # As an assumption of the export, this is tried at every size, and verified where it fails.
    torch._check(length == torch.sym_int(size))
    return length


def _resampled(x: torch.Tensor, axis: int, length: Any, scale: Any, cubic: bool) -> torch.Tensor:
    places = (torch.arange(length, device=x.device) + 0.5) / scale - 0.5
    below = places.floor()
    shape = [-1 if each == axis else 1 for each in range(x.ndim)]

    def tap(offset: int) -> torch.Tensor:
        far = (places - below - offset).abs()
        if not cubic:
            weight = 1 - far
        elif offset in (0, 1):
            weight = ((_CUBIC + 2) * far - (_CUBIC + 3)) * far * far + 1
        else:
            weight = (((far - 5) * far + 8) * far - 4) * _CUBIC
        index = (below.long() + offset).clamp(0, x.shape[axis] - 1)
        return x.index_select(axis, index) * weight.reshape(shape)

    first, *others = map(tap, range(-1, 3) if cubic else range(2))
    return sum(others, first)
