"""Finds in one real call what would make a build fail slowly, or give a poor engine."""

import sys
from typing import Any

import torch

_TO_NUMPY = {"numpy", "__array__", "__dlpack__"}
_SIZED_BY_DATA = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "nms"}


class Probe(torch.overrides.TorchFunctionMode):
    leaves_pytorch = ""  # The place in the code.
    sized_by_data = ""  # The operation.

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "").partition(".")[0]
        if name in _TO_NUMPY:
            self.leaves_pytorch = self.leaves_pytorch or _caller()
        elif name in _SIZED_BY_DATA or (name == "where" and len(args) == 1 and not kwargs):
            self.sized_by_data = self.sized_by_data or name
        return function(*args, **kwargs or {})

    def obstacle(self, has_parts: bool) -> str:
        """An engine can hold sizes that depend on the data, but the parts before them do better."""
        if self.leaves_pytorch:
            return f"It hands a tensor to NumPy or another library, in {self.leaves_pytorch}."
        if self.sized_by_data and has_parts:
            return f"Its sizes depend on the data, through {self.sized_by_data}."
        return ""


def _caller() -> str:
    """Name the class of the innermost `forward` that is running."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "forward":
        frame = frame.f_back
    owner = next(iter(frame.f_locals.values()), None) if frame else None
    return f"{type(owner).__name__}.forward" if isinstance(owner, torch.nn.Module) else "its code"
