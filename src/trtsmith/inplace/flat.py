"""One variant of a module's calls, as a model that `build` takes: tensors in, and tensors out."""

import collections
import copy

import torch

from trtsmith.inplace import patterns
from trtsmith.inplace.sites import Variant, new_outputs


class Flat(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, variant: Variant) -> None:
        """Take a copy of the module, without its own hooks: they run around the engine too."""
        super().__init__()
        self.part, self.training = _without_hooks(module), False
        self._arguments, self._result = variant.form.arguments, variant.result
        self._names, self._by_position = variant.input_names, variant.by_position

    def forward(self, **named: torch.Tensor) -> dict[str, torch.Tensor]:
        tensors = [named[name] for name in self._names]
        items = list(patterns.rebuild(self._arguments, tensors).items())
        leading = [value for _, value in items[: self._by_position]]
        result = self.part.forward(*leading, **dict(items[self._by_position :]))
        found = dict(enumerate(tensors))
        is_real = not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        for index, tensor in patterns.tensors_at(self._result, result):
            first = found.setdefault(index, tensor)
            if is_real and first is not tensor and not torch.equal(first, tensor):
                raise ValueError("It returns one tensor twice in some calls, and not in others")
        outputs = new_outputs(self._result, len(tensors))
        return {f"output_{place}": found[leaf[1]] for place, leaf in enumerate(outputs)}


def _without_hooks(module: torch.nn.Module) -> torch.nn.Module:
    fields = [item for layer in module.modules() for item in vars(layer).items()]
    copies: dict[int, object] = {  # Weight norm leaves tensors that cannot be copied.
        id(value): value.detach().clone()
        for _, value in fields
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    for key, value in vars(module).items():
        if key.startswith("_forward_") and isinstance(value, dict):
            copies[id(value)] = collections.OrderedDict()
    return copy.deepcopy(module, copies)
