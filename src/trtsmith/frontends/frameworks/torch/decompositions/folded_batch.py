"""Convolutions with a group for each sample, as in StyleGAN. ONNX's number of groups is fixed."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from trtsmith.frontends.frameworks.torch.substitutes import Function, is_fixed

DESCRIPTION = (
    "A convolution whose number of groups follows a size became one matrix product for each place "
    "in its kernel, which is slower. A fixed batch keeps the convolution."
)


def _by_axis(setting: Any, weight: torch.Tensor) -> list[int]:
    listed = [int(each) for each in (setting if isinstance(setting, Sequence) else [setting])]
    return listed * ((weight.ndim - 2) // len(listed))


def _spans(weight: torch.Tensor, dilation: Any) -> list[int]:
    """Give the distance from the kernel's first place to its last, on each axis."""
    gaps = _by_axis(dilation, weight)
    return [gap * (int(size) - 1) for gap, size in zip(gaps, weight.shape[2:], strict=True)]


def _convolve(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Any:
    if is_fixed(groups) or input.ndim != weight.ndim:
        return NotImplemented
    if padding == "same":
        margins = [(span // 2, span - span // 2) for span in _spans(weight, dilation)]
    else:
        margins = [(n, n) for n in _by_axis(0 if padding == "valid" else padding, weight)]
    kernels = weight.reshape(groups, -1, *weight.shape[1:])
    return _products(input, kernels, bias, stride, margins, dilation)


def _convolve_transposed(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Any:
    """Put zeros between the input's values, and convolve with the mirrored kernel."""
    if is_fixed(groups) or input.ndim != weight.ndim:
        return NotImplemented
    x, margins = input, []
    settings = (_by_axis(each, weight) for each in (stride, padding, output_padding))
    for axis, (span, step, cut, more) in enumerate(
        zip(_spans(weight, dilation), *settings, strict=True), 2
    ):
        x = torch.stack([x, *[torch.zeros_like(x)] * (step - 1)], axis + 1).flatten(axis, axis + 1)
        margins.append((span - cut, span - cut + more - (step - 1)))
    mirrored = weight.flip(list(range(2, weight.ndim)))
    kernels = mirrored.reshape(groups, -1, *weight.shape[1:]).transpose(1, 2)
    return _products(x, kernels, bias, 1, margins, dilation)


def _products(
    x: torch.Tensor,
    kernels: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Any,
    margins: Sequence[tuple[int, int]],
    dilation: Any,
) -> torch.Tensor:
    """Convolve with `kernels` of shape (groups, outputs, inputs, ...). A margin may be negative."""
    steps, gaps = _by_axis(stride, kernels[0]), _by_axis(dilation, kernels[0])
    x = functional.pad(x, [max(n, 0) for pair in reversed(margins) for n in pair])
    axes = list(zip(margins, _spans(kernels[0], dilation), steps, gaps, strict=True))
    total: Any = None
    for place in itertools.product(*(range(int(size)) for size in kernels.shape[3:])):
        window = [
            slice(i * gap - min(before, 0), i * gap - span + min(after, 0) or None, step)
            for i, ((before, after), span, step, gap) in zip(place, axes, strict=True)
        ]
        seen = x[(..., *window)]
        columns = seen.reshape(x.shape[0], kernels.shape[0], kernels.shape[2], -1)
        product = kernels[(..., *place)] @ columns
        total = product if total is None else total + product
    total = total.reshape(x.shape[0], -1, *seen.shape[2:])
    return total if bias is None else total + bias.reshape(-1, *[1] * len(axes))


FORMS: dict[str, Function] = {
    f"aten::{name}{rank}d": form
    for rank in (1, 2, 3)
    for name, form in (("conv", _convolve), ("conv_transpose", _convolve_transposed))
}
