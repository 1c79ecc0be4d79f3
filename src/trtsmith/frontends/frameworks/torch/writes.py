"""Inputs that a PyTorch model writes into. An engine cannot, so it gives them as outputs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from trtsmith.errors import InputError

Tensors = dict[str, torch.Tensor]


class WithoutData(torch.overrides.TorchFunctionMode):
    """Makes a write through `data` one into the tensor itself, which an exporter can follow."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__self__", None) is torch._C.TensorBase.__dict__["data"]:
            if function.__name__ == "__get__":
                return args[0]
            if args[0].shape == args[1].shape and args[0].dtype == args[1].dtype:
                args[0].copy_(args[1])
                return None
        return function(*args, **kwargs or {})


class WrittenInputs:
    def __init__(self) -> None:
        self.outputs: dict[str, str] = {}  # By input, the output that holds its new value.
        self._is_written: dict[str, bool] = {}  # As the first call with that input showed.
        self._last: Tensors = {}

    @contextlib.contextmanager
    def watching(self, tensors: Tensors, values: dict[str, np.ndarray] | None) -> Iterator[None]:
        """Note what the block writes. Only the `values` show a write through `data`."""
        versions = {name: tensor._version for name, tensor in tensors.items()}
        yield
        for name, tensor in tensors.items():
            written = tensor._version != versions[name] or (
                values is not None
                and tensor.detach().cpu().numpy().tobytes() != values[name].tobytes()
            )
            if written and not self._is_written.setdefault(name, True):
                raise InputError(
                    f"The model writes into input {name!r} in some calls and not in others, so an "
                    "engine cannot follow it. Let the model write into a clone, and return that."
                )
            self._is_written.setdefault(name, False)
        self._last = {name: each for name, each in tensors.items() if self._is_written[name]}

    def as_outputs(self, outputs: dict[str, Any]) -> Tensors:
        """Name those of the last call. One that the model returns itself keeps that name."""
        for name, tensor in self._last.items():
            free = f"{name}_output"
            while free in outputs:
                free += "_"
            self.outputs[name] = next((n for n, each in outputs.items() if each is tensor), free)
        return {self.outputs[name]: tensor for name, tensor in self._last.items()}
