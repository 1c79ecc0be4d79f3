"""Runs a model in FP32, though its code asks for 16 bits. The build then chooses the types."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from trtsmith.frontends.frameworks.torch.substitutes import name_of

NARROW = (torch.float16, torch.bfloat16)


class WithoutNarrowCasts(torch.overrides.TorchFunctionMode):
    """For a model whose weights were widened, and would no longer meet their inputs' type."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.Tensor.half, torch.Tensor.bfloat16):
            return args[0].float()
        if name_of(function) == "aten::view":  # With a type, it reads the same bits as that.
            return function(*args, **kwargs or {})
        return function(
            *map(_wide, args), **{key: _wide(each) for key, each in (kwargs or {}).items()}
        )


def _wide(argument: Any) -> Any:
    return torch.float32 if isinstance(argument, torch.dtype) and argument in NARROW else argument


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """Let `torch.autocast` do nothing on this thread."""
    owner, thread = torch.amp.autocast_mode.autocast, threading.get_ident()

    def idle(name: str) -> Any:
        real = getattr(owner, name)
        return lambda *given: None if threading.get_ident() == thread else real(*given)

    with mock.patch.multiple(owner, __enter__=idle("__enter__"), __exit__=idle("__exit__")):
        yield
