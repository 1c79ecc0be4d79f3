"""A PyTorch function that was given for a node of an ONNX graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trtsmith.frontends.frameworks.torch.model import TorchModel
from trtsmith.frontends.frameworks.torch.substitutes import Function


class TorchFunction(TorchModel):
    """Takes the node's inputs by position, and its attributes as keywords."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._module = (
            function.eval() if isinstance(function, torch.nn.Module) else torch.nn.Module()
        )
        self._settle()

    def bind(self, inputs: Sequence[str | None], attributes: Mapping[str, Any]) -> None:
        """Serve this node from now on. None stands for an input that it leaves out."""
        self._inputs = inputs
        self._attributes = {
            name: torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
            for name, value in attributes.items()
        }

    def _call(self, module: Any, tensors: dict[str, torch.Tensor]) -> Any:
        inputs = (tensors[name] if name else None for name in self._inputs)
        return self._function(*inputs, **self._attributes)
