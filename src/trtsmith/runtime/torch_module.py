"""A loaded model in the place of a PyTorch module."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trtsmith.core import trees
from trtsmith.errors import InputError
from trtsmith.runtime.runner import Runner

_ABSENT = object()


class EngineModule(torch.nn.Module):
    """Runs inference alone: its results carry no gradients."""

    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self.runner = runner
        structure = (runner._manifest and runner._manifest.structure) or _plain_structure(runner)
        self._positional, self._result = structure["positional"], structure["result"]
        self._parameters_taken = {key for key, _ in structure["arguments"]["items"]}
        self._leaves = list(trees.leaves(structure["arguments"]))
        self.eval()

    def forward(self, *leading: Any, **keywords: Any) -> Any:
        if len(leading) > len(self._positional):
            raise InputError(f"The model takes the arguments {self._positional}. Pass no more.")
        tensors = self._inputs(dict(zip(self._positional, leading, strict=False)) | keywords)
        given = [tensor for tensor in tensors.values() if isinstance(tensor, torch.Tensor)]
        device = next((t.device for t in given if t.is_cuda), torch.device("cpu"))
        narrow = next((t.dtype for t in given if t.dtype in (torch.half, torch.bfloat16)), None)
        if device.type == "cpu" or not self.runner.is_engine:
            tensors = {name: _on_host(tensor) for name, tensor in tensors.items()}
        outputs = {}
        for name, array in self.runner(tensors).items():
            tensor = torch.as_tensor(array, device=device)
            outputs[name] = tensor.to(narrow) if narrow and tensor.is_floating_point() else tensor
        return trees.rebuild(self._result, outputs)

    def _inputs(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Name the tensors. Refuse an argument that the build left out, or held constant."""
        for name, value in arguments.items():
            if name not in self._parameters_taken and value is not None:
                raise InputError(
                    f"The engine was built without the argument {name!r}. Leave it out, or build "
                    "again with it among the example inputs."
                )
        tensors = {}
        for route, leaf in self._leaves:
            value = _follow(arguments, route)
            if leaf["kind"] == "tensor":
                if value is _ABSENT or value is None:
                    raise InputError(f"The argument {trees.dotted(route)!r} is missing. Pass it.")
                tensors[leaf["name"]] = value
            elif value is _ABSENT or hasattr(value, "shape") or value != leaf["value"]:
                raise InputError(
                    f"The engine was built with {trees.dotted(route)}={leaf['value']!r}. "
                    "Pass that, or build again."
                )
        return tensors


def _follow(value: Any, route: trees.Route) -> Any:
    for key in route:
        try:
            indexed = isinstance(value, Mapping) or isinstance(key, int)
            value = value[key] if indexed else getattr(value, key)
        except (LookupError, AttributeError, TypeError):
            return _ABSENT
    return value


def _on_host(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    return (value.float() if value.dtype == torch.bfloat16 else value).detach().cpu().numpy()


def _plain_structure(runner: Runner) -> dict[str, Any]:
    """Describe a model from no module: its inputs in order, and one output or a tuple."""
    names = [spec.name for spec in runner.inputs]
    results = [{"kind": "tensor", "name": spec.name} for spec in runner.outputs]
    several = {"kind": "tuple", "items": list(enumerate(results))}
    return {
        "positional": names,
        "arguments": {"kind": "dict", "items": [[n, {"kind": "tensor", "name": n}] for n in names]},
        "result": results[0] if len(results) == 1 else several,
    }
