"""Gives an export the results of the fast paths that only a model's own library can take."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from trtsmith.frontends.frameworks.torch.libraries import library_of


@contextlib.contextmanager
def in_exportable_form(model: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for part in model.modules():
            if isinstance(part, torch.nn.TransformerEncoder) and getattr(
                part, "use_nested_tensor", False
            ):
                _zero_the_padding(part, stack)
            elif library_of(part) and getattr(part, "_can_set_experts_implementation", bool)():
                stack.callback(part.set_experts_implementation, part.config._experts_implementation)
                part.set_experts_implementation("batched_mm")
        yield


def _zero_the_padding(encoder: Any, stack: contextlib.ExitStack) -> None:
    """It runs on nested tensors if every row is padded at its end, and the padding is then zero."""
    masks: list[Any] = []

    def note(_: Any, args: Any, kwargs: Any) -> None:
        given = (
            inspect.signature(torch.nn.TransformerEncoder.forward)
            .bind_partial(encoder, *args, **kwargs)
            .arguments
        )
        masks[:] = [given.get("src_key_padding_mask") if given.get("mask") is None else None]

    def zero(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
        if not masks or masks[0] is None or output.ndim != 3:
            return output
        hidden = masks[0] != 0
        if encoder.mask_check:
            follows_padding = (hidden.int().cumsum(1) > 0) & ~hidden
            hidden = hidden & (follows_padding.int().sum() == 0)
        return torch.where(hidden[..., None], 0.0, output)

    if type(encoder).forward is torch.nn.TransformerEncoder.forward:
        stack.enter_context(encoder.register_forward_pre_hook(note, with_kwargs=True))
        stack.enter_context(encoder.layers[-1].register_forward_hook(zero))
