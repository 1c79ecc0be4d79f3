"""A source that works at one batch size, seen as one that takes any.

Its reference runs the samples singly, or in groups of the traced size. So every later check proves
that a batch equals its samples run on their own.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtsmith.core.arrays import Arrays
from trtsmith.core.shapes import Profile, Range, Shapes, batched_inputs, corner
from trtsmith.core.tensors import some_names
from trtsmith.data.noise import Noise
from trtsmith.errors import ExecutionError, InputError
from trtsmith.graph.describe import constant, every_node
from trtsmith.graph.tidy import tidy
from trtsmith.onnx_runtime.runner import OnnxRunner
from trtsmith.onnx_runtime.sessions import Unrunnable
from trtsmith.repairs import Repair
from trtsmith.repairs.dynamic_batch import BatchRepair, refusal
from trtsmith.runtime.runner import Runner
from trtsmith.sources.source import Source, View
from trtsmith.verification.compare import compare

log = logging.getLogger(__name__)

_ROUNDING = 1e-3


class Rebatched(View):
    def __init__(self, inner: Source, traced: int, names: Sequence[str]) -> None:
        """`names` are the inputs that carry the batch."""
        inputs = [
            dataclasses.replace(s, shape=("batch", *s.shape[1:])) if s.name in names else s
            for s in inner.inputs
        ]
        super().__init__(inner, inputs, traced)
        self._traced, self._names = traced, names

    def inner_inputs(self, inputs: Arrays, start: int = 0) -> Arrays:
        rows = np.arange(start, start + self._traced)
        return inputs | {name: inputs[name].take(rows, 0, mode="clip") for name in self._names}

    def run(self, inner: Runner, inputs: Arrays) -> Arrays:
        total, traced = len(inputs[self._names[0]]), self._traced
        parts = [inner(self.inner_inputs(inputs, start)) for start in range(0, total, traced)]
        joined = {}
        for name, first in parts[0].items():
            if not first.ndim:
                raise InputError(
                    f"The batch cannot be made dynamic: output {name!r} has no axis for it. "
                    "Build at the model's own batch size."
                )
            axis = first.shape.index(traced) if traced in first.shape else 0
            whole = np.concatenate([part[name] for part in parts], axis)
            joined[name] = whole.take(np.arange(first.shape[axis] * total // traced), axis)
        return joined

    def graph(self, profiles: Sequence[Profile], exporter: str | None) -> ir.Model:
        log.info("Making the batch dynamic")
        fixed = [self._at(profile, Range.fixed(self._traced)) for profile in profiles]
        model = self.inner_graph(fixed, exporter).clone()
        for value in model.graph.inputs:
            if value.name in self._names and value.shape:
                value.shape = ir.Shape(["batch", *value.shape[1:]])
        model = tidy(model, [self._at(profile, Range(1, 2, 3)) for profile in profiles])
        shapes = corner(self._at(profiles[0], Range.fixed(self._traced + 2)), "min")
        probe = Noise(self.inputs, model).draw(shapes, positive=True)
        repair = BatchRepair(model, self.inner_inputs(probe), probe)
        self._prove(model := tidy(model), probe, repair.suspect)
        freed = f" It was traced into {some_names(repair.changed)}." * bool(repair.changed)
        words = f"The batch of {self._traced} is now dynamic, and equals its samples run singly."
        self.repairs = (*self.repairs, Repair("dynamic-batch", words + freed))
        return model

    def _at(self, profile: Profile, batch: Range) -> Profile:
        return profile | {name: (batch, *profile[name][1:]) for name in self._names}

    def _prove(self, model: ir.Model, probe: Arrays, suspect: ir.Node | None) -> None:
        outputs = OnnxRunner(model, literal=True)(probe)
        with self.runner() as singly:
            expected = singly(probe)
        for value in model.graph.outputs:
            name = str(value.name)
            found = compare(name, outputs[name], expected[name], _ROUNDING)
            if not found.passed and (node := suspect or value.producer()):
                fault = f"mixes or loses the samples, so output {name!r} differs: {found.fault}."
                raise refusal(node, fault)


def fixed_batch(source: Source) -> tuple[int, list[str]] | None:
    """The size at which every input fixes axis 0, and those inputs."""
    ranked = [spec for spec in source.inputs if spec.shape]
    sizes = {spec.shape[0] for spec in ranked}
    size = sizes.pop() if len(sizes) == 1 else None
    return (size, [spec.name for spec in ranked]) if isinstance(size, int) and size else None


def untraced(source: Source, profiles: Sequence[Profile]) -> Source:
    """An ONNX file may call its batch dynamic, and still have one size traced into its nodes.

    It then fails at other sizes, or merges their samples into one.
    """
    names, model = batched_inputs(profiles), source.model
    if not names or model is None or isinstance(source, Rebatched):
        return source
    if not (suspects := _leading_sizes(model)):
        return source
    noise, smallest = Noise(source.inputs, model), corner(profiles[0], "min")

    def output_shapes(runner: Runner, batch: int) -> Shapes | None:
        shapes = smallest | {name: (batch, *smallest[name][1:]) for name in names}
        with contextlib.suppress(ExecutionError):
            return {name: array.shape for name, array in runner(noise.draw(shapes)).items()}
        return None

    with contextlib.suppress(Unrunnable), source.runner() as runner:
        for size in suspects:
            if traced := output_shapes(runner, size):
                larger = output_shapes(runner, size + 1)
                if larger is None or any(_merged(traced[n], larger[n], size) for n in traced):
                    return Rebatched(source, size, names)
                break
    return source


def _merged(traced: tuple[int, ...], larger: tuple[int, ...], size: int) -> bool:
    """Whether axis 0 kept the traced size, while an axis that is not the batch grew."""
    moved = any((a, b) == (size, size + 1) for a, b in zip(traced, larger, strict=False))
    return traced != larger and traced[:1] == larger[:1] == (size,) and not moved


def _leading_sizes(model: ir.Model) -> list[int]:
    """The batch sizes that might have been traced: 1, and what constant shapes start with."""
    nodes = every_node(model)
    shaping = [n for n in nodes if n.op_type in ("Reshape", "Expand", "Tile", "Resize", "Concat")]
    targets = [constant(value) for node in shaping for value in node.inputs[1:]]
    starts = {int(a.flat[0]) for a in targets if a is not None and a.dtype == np.int64 and a.size}
    return sorted({1, *(size for size in starts if 1 < size <= 64)})[:4] if shaping else []
