"""A graph that works at one batch size is made to take any, and held to its samples run singly."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtsmith.core.arrays import Arrays
from trtsmith.core.shapes import Profile, Range, Shapes, batched_inputs, corner
from trtsmith.core.tensors import TensorSpec, some_names
from trtsmith.errors import ExecutionError, InputError
from trtsmith.graph.describe import constant, every_node
from trtsmith.graph.passes import ANYWHERE, Change, Context, Edit, Pass
from trtsmith.graph.tidy import tidy
from trtsmith.passes.repairs.batch_walk import BatchWalk, refusal
from trtsmith.runtime.onnxruntime.runner import OnnxRunner
from trtsmith.runtime.runner import Runner
from trtsmith.tasks.data.noise import Noise
from trtsmith.verification.compare import compare

log = logging.getLogger(__name__)

NAME = "dynamic-batch"
_ROUNDING = 1e-3


@dataclass(frozen=True)
class TracedBatch:
    size: int
    names: Sequence[str]  # The inputs that carry it.

    def within(self, profile: Profile, batch: Range) -> Profile:
        return profile | {name: (batch, *profile[name][1:]) for name in self.names}

    def part(self, inputs: Arrays, start: int = 0) -> Arrays:
        """Return a batch of the traced size. The last sample fills it up."""
        rows = np.arange(start, start + self.size)
        return inputs | {name: inputs[name].take(rows, 0, mode="clip") for name in self.names}

    def run_in_parts(self, runner: Runner, inputs: Arrays, axes: Mapping[str, int]) -> Arrays:
        """Run any batch. Join each output on its axis; one with none must not vary."""
        total = len(inputs[self.names[0]])
        parts = [runner(self.part(inputs, start)) for start in range(0, total, self.size)]
        joined = dict(parts[0])
        for name, axis in axes.items():
            whole = np.concatenate([part[name] for part in parts], axis)
            length = parts[0][name].shape[axis] * total // self.size
            joined[name] = whole.take(np.arange(length), axis)
        for name in joined.keys() - axes.keys():
            if any(not compare(name, part[name], joined[name], _ROUNDING).passed for part in parts):
                raise InputError(
                    f"The batch cannot be made dynamic: output {name!r} has no axis for it. "
                    "Build at the model's own batch size."
                )
        return joined


@dataclass(frozen=True, kw_only=True)
class FreedBatch(Edit):
    output_axes: Mapping[str, int]  # Where the batch is, in each output that has it.


@dataclass(frozen=True, kw_only=True)
class DynamicBatch(Pass):
    phase = "repair"
    name: str = NAME
    traced: TracedBatch
    original: Runner  # Runs the source at the traced size.

    def __call__(self, source: ir.Model, context: Context = ANYWHERE) -> FreedBatch:
        traced, original, profiles = self.traced, self.original, context.profiles
        log.info("Making the batch dynamic")
        model = source.clone()
        for value in model.graph.inputs:
            if value.name in traced.names and value.shape:
                value.shape = ir.Shape(["batch", *value.shape[1:]])
        model = tidy(model, [traced.within(profile, Range(1, 2, 3)) for profile in profiles])
        shapes = corner(traced.within(profiles[0], Range.fixed(traced.size + 2)), "min")
        probe = Noise(original.inputs, model).draw(shapes, positive=True)
        walk = BatchWalk(model, traced.part(probe), probe)
        model = tidy(model)
        outputs = OnnxRunner(model, literal=True)(probe)
        expected = traced.run_in_parts(original, probe, walk.output_axes)
        for value in model.graph.outputs:
            name = str(value.name)
            found = compare(name, outputs[name], expected[name], _ROUNDING)
            if not found.passed and (node := walk.suspect or value.producer()):
                fault = f"mixes or loses the samples, so output {name!r} differs: {found.fault}."
                raise refusal(node, fault)
        words = f"The batch of {traced.size} is now dynamic, and equals its samples run singly."
        if walk.changed:
            words += f" It was traced into {some_names(walk.changed)}."
        return FreedBatch(model, (Change(self.name, (words,)),), output_axes=walk.output_axes)


def declared_batch(inputs: Sequence[TensorSpec]) -> TracedBatch | None:
    """Find the size at which every input fixes axis 0."""
    ranked = [spec for spec in inputs if spec.shape]
    sizes = {spec.shape[0] for spec in ranked}
    size = sizes.pop() if len(sizes) == 1 else None
    return TracedBatch(size, [s.name for s in ranked]) if isinstance(size, int) and size else None


def hidden_batch(
    model: ir.Model, runner: Runner, profiles: Sequence[Profile]
) -> TracedBatch | None:
    """Find a size that is traced into the nodes of a graph that calls its batch dynamic.

    Such a graph fails at other sizes, or merges their samples into one.
    """
    names, smallest = batched_inputs(profiles), corner(profiles[0], "min")
    noise = Noise(runner.inputs, model)

    def output_shapes(batch: int) -> Shapes | None:
        shapes = smallest | {name: (batch, *smallest[name][1:]) for name in names}
        with contextlib.suppress(ExecutionError):
            return {name: array.shape for name, array in runner(noise.draw(shapes)).items()}
        return None

    for size in leading_sizes(model):
        if traced := output_shapes(size):
            larger = output_shapes(size + 1)
            wrong = larger is None or any(_merged(traced[n], larger[n], size) for n in traced)
            return TracedBatch(size, names) if wrong else None
    return None


def _merged(traced: tuple[int, ...], larger: tuple[int, ...], size: int) -> bool:
    """Tell whether axis 0 kept the traced size, while an axis that is not the batch grew."""
    moved = any((a, b) == (size, size + 1) for a, b in zip(traced, larger, strict=False))
    return traced != larger and traced[:1] == larger[:1] == (size,) and not moved


def leading_sizes(model: ir.Model) -> list[int]:
    """List the batch sizes that might have been traced: 1, and what constant shapes start with."""
    nodes = every_node(model)
    shaping = [n for n in nodes if n.op_type in ("Reshape", "Expand", "Tile", "Resize", "Concat")]
    targets = [constant(value) for node in shaping for value in node.inputs[1:]]
    starts = {int(a.flat[0]) for a in targets if a is not None and a.dtype == np.int64 and a.size}
    return sorted({1, *(size for size in starts if 1 < size <= 64)})[:4] if shaping else []
