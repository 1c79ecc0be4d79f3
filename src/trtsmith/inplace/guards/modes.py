"""The settings of PyTorch that change what a call does, though they are no arguments."""

import sys
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.modules import module as _module

Autocast = tuple[Any, Any]  # Its type on the CPU and on the GPU, where it is on.

RECORDING_HOOKS = "transformers.utils.output_capturing"


def autocast() -> Autocast:
    on, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    return on("cpu") and dtype("cpu"), on("cuda") and dtype("cuda")


def is_intercepted() -> bool:
    """Tell whether anything expects to see the call's layers or operations, as a tracer does."""
    return bool(
        torch._C._get_tracing_state()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
        or _transformers_is_recording()
    )


def _transformers_is_recording() -> bool:
    """Its hooks stay on a model's layers for good, and act only while it collects their outputs."""
    library = sys.modules.get(RECORDING_HOOKS)
    return library is not None and bool(library._active_collector.get())
