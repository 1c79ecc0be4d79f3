"""A loaded engine that takes and gives a module's own tensors."""

import torch

from trtsmith.inplace import stalls
from trtsmith.inplace.sites import Shapes, Variant, new_outputs
from trtsmith.inplace.store import Facts
from trtsmith.runtime.engine import Engine
from trtsmith.runtime.runner import Runner


class PartEngine:
    def __init__(self, variant: Variant, runner: Runner, facts: Facts, cached: bool) -> None:
        self.variant, self.facts, self.cached, self._runner = variant, facts, cached, runner
        self._device = torch.device("cuda", runner._gpu) if runner.is_engine else None
        names = variant.input_names
        self._inputs = [
            (spec.name, names.index(spec.name), getattr(torch, spec.dtype))
            for spec in runner.inputs
        ]
        self._outputs = [
            (f"output_{index}", leaf[3], leaf[2])
            for index, leaf in enumerate(new_outputs(variant.result, len(names)))
        ]
        self._ranges = [axis for axes in variant.profile.values() for axis in axes]
        self._tied = variant.tied_axes
        self._part = ""
        # The shapes at which it has been held to its module, each with what was wrong there.
        self.faults: dict[Shapes, str] = dict.fromkeys(variant.shapes, "")

    def end_trials(self, part: str) -> None:
        """From now on, the user hears of the first call that waits for kernels."""
        self._part = part
        if isinstance(self._runner, Engine):
            self._runner._plan._told_of_a_stall = False

    def admits(self, shapes: Shapes) -> bool:
        if shapes in self.variant.shapes:
            return True
        sizes = [size for shape in shapes for size in shape]
        return all(a.min <= n <= a.max for a, n in zip(self._ranges, sizes, strict=True)) and all(
            len({sizes[place] for place in places}) == 1 for places in self._tied
        )

    def __call__(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Every result is a new tensor. On a GPU, the work is queued on PyTorch's stream."""
        inputs = {}
        for name, index, dtype in self._inputs:
            tensor = tensors[index].detach() if tensors[index].requires_grad else tensors[index]
            if tensor.dtype is not dtype and tensor.is_floating_point():
                tensor = tensor.to(dtype)  # The runner's own conversion would wait for the GPU.
            if self._device is None:
                inputs[name] = tensor.to("cpu", copy=True).numpy()
            else:
                inputs[name] = tensor.to(self._device)
        token = stalls.calling.set(self._part)
        try:
            outputs = self._runner(inputs)
        finally:
            stalls.calling.reset(token)
        if self._device is None:
            outputs = {name: torch.tensor(array) for name, array in outputs.items()}
        return [outputs[name].to(device, dtype) for name, device, dtype in self._outputs]

    def close(self) -> None:
        self._runner.close()
