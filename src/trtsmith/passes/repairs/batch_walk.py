"""A graph that was traced at one batch size, made to take any.

It is walked with real values at two sizes, the traced one and a probe. Where a node would pin the
probe's batch, its target shape is made to follow the batch, or its constant operand is repeated.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from trtsmith.core.arrays import Arrays
from trtsmith.errors import InputError
from trtsmith.graph.describe import bodies, constant, values_read
from trtsmith.graph.edit import Editor
from trtsmith.runtime.onnxruntime.stepping import StepError, run_node

_TARGETS = {"Reshape": 1, "Expand": 1, "Resize": 3}  # The input that states the result's shape.
_BLIND = {"Shape", "Size", "CastLike"}  # They read no values of the samples.


class _Seen(NamedTuple):
    traced: Any
    probed: Any
    lead: int = 1  # Where the batch is merged into an axis: the size of what varies more slowly.

    @property
    def axis(self) -> int | None:
        """The one axis that grew."""
        if isinstance(self.traced, list) or self.traced.ndim != self.probed.ndim:
            return None
        grown = np.flatnonzero(np.not_equal(self.traced.shape, self.probed.shape))
        return int(grown[0]) if len(grown) == 1 else None

    @property
    def outer(self) -> int:
        """The size of all that varies more slowly than the batch."""
        return math.prod(self.traced.shape[: self.axis]) * self.lead


class BatchWalk:
    """Changes a tidy `model` whose inputs are dynamic. `probe` starts with `traced`."""

    def __init__(self, model: ir.Model, traced: Arrays, probe: Arrays) -> None:
        self.changed: list[str | None] = []
        self.suspect: ir.Node | None = None  # The first node that mixes or loses the samples.
        self.output_axes: dict[str, int] = {}  # Of the outputs that grow with the batch.
        self._outputs = set(model.graph.outputs)
        self._opsets, self._editor = model.opset_imports, Editor(model)
        self._seen = {v: _Seen(traced[str(v.name)], probe[str(v.name)]) for v in model.graph.inputs}
        first = next(value for value, seen in self._seen.items() if seen.axis == 0)
        self._traced, self._probe = (len(array) for array in self._seen[first][:2])
        shape = self._editor.before(model.graph[0], "Shape", first)
        self._batch = self._editor.before(model.graph[1], "Gather", shape, [0])
        self._done: set[ir.Node] = set()
        self._lost: ir.Node | None = None
        self._walk(model.graph)
        if self._lost:  # However little that shows in these values.
            raise refusal(self._lost, "joins or drops the samples of a batch.")

    def _walk(self, graph: ir.Graph) -> None:
        for node in list(graph):
            if node.op_type in _TARGETS:
                self._free_target(node)
            self._enter_bodies(node)
            try:
                self._run(node)
            except StepError as error:
                if not self._repeat_constants(node):
                    raise refusal(node, f"cannot take a batch of {self._probe}: {error}") from error
            self._done.add(node)
            for value in values_read(node):
                if value is not self._batch and self._done.issuperset(value.consumers()):
                    self._seen.pop(value, None)

    def _enter_bodies(self, node: ir.Node) -> None:
        """Both branches of an If, and the first turn of a Loop."""
        kept = {value: self._value(value) for value in values_read(node)}
        for body in bodies(node) if node.op_type in ("If", "Loop") else ():
            start = [_Seen(np.array(x), np.array(x)) for x in (0, True)]
            carried = [self._value(value) for value in node.inputs[2:]]
            self._seen.update(zip(body.inputs, start + carried, strict=False))
            with contextlib.suppress(InputError):  # It may be one that these inputs do not take.
                self._walk(body)
            self._seen.update(kept)

    def _value(self, value: ir.Value | None) -> _Seen:
        assert value is not None
        if (array := constant(value)) is not None:
            return _Seen(array, array)
        if value not in self._seen and (added := value.producer()):
            self._run(added)
        return self._seen[value]

    def _run(self, node: ir.Node) -> None:
        read = {str(value.name): self._value(value) for value in values_read(node)}
        runs = [run_node(node, self._opsets, {n: s[i] for n, s in read.items()}) for i in (0, 1)]
        grown = [seen for seen in read.values() if seen.axis is not None]
        for value, *pair in zip((v for v in node.outputs if v.name), *runs, strict=True):
            seen = _Seen(*pair)
            if grown and seen.axis is not None:
                seen = seen._replace(lead=self._lead(node, grown[0], seen))
            self._seen[value] = seen
            if value in self._outputs and seen.axis is not None:
                self.output_axes[str(value.name)] = seen.axis
            is_tensor = not isinstance(seen.traced, list) and seen.traced.size
            if grown and is_tensor and seen.axis is None and node.op_type not in _BLIND:
                self._lost = self._lost or node
            if grown and not self.suspect and not self._keeps_samples(node, seen):
                self.suspect = node

    def _lead(self, node: ir.Node, taken: _Seen, given: _Seen) -> int:
        if node.op_type in ("Reshape", "Flatten"):
            return max(taken.outer // max(given.outer, 1), 1)
        return taken.lead if taken.traced.shape[taken.axis] == given.traced.shape[given.axis] else 1

    def _keeps_samples(self, node: ir.Node, seen: _Seen) -> bool:
        if isinstance(seen.traced, list) or node.op_type in _BLIND:
            return True
        if (
            seen.axis is None
            or not seen.traced.size
            or seen.traced.size % (seen.outer * self._traced)
        ):
            return False
        alone = seen.traced.reshape(seen.outer, self._traced, -1).astype(np.float64)
        if seen.probed.size != alone.size // self._traced * self._probe:
            return False
        among = seen.probed.reshape(seen.outer, self._probe, -1)[:, : self._traced]
        return not np.linalg.norm(among - alone) > 1e-3 * np.linalg.norm(alone)

    def _free_target(self, node: ir.Node) -> None:
        index = _TARGETS[node.op_type]
        if len(node.inputs) <= index or node.inputs[index] is None or "axes" in node.attributes:
            return
        data, target = self._value(node.inputs[0]), self._value(node.inputs[index])
        if data.axis is None or not target.traced.size or (target.traced != target.probed).any():
            return
        sizes = target.traced.tolist()
        axis = data.axis + len(sizes) - data.traced.ndim
        if node.op_type == "Reshape":
            copied = [data.traced.shape[i] if size == 0 else size for i, size in enumerate(sizes)]
            with contextlib.suppress(ValueError):
                if (shape := data.traced.reshape(copied).shape) != data.traced.shape:
                    axis = _batch_axis(shape, data.outer, self._traced)
        least = 2 if node.op_type == "Expand" else 1  # There, a 1 already follows the data.
        if 0 <= axis < len(sizes) and sizes[axis] >= least and not sizes[axis] % self._traced:
            node.replace_input_with(index, self._following(node, node.inputs[index], sizes, axis))
            self.changed.append(node.name)

    def _following(self, node: ir.Node, target: Any, sizes: list[int], axis: int) -> ir.Value:
        editor, chosen = self._editor, np.arange(len(sizes)) == axis
        if node.op_type == "Reshape" and constant(target) is not None and min(sizes) > 0:
            return editor.constant(node, np.where(chosen, -1, sizes))
        for_one = editor.before(node, "Div", target, np.where(chosen, self._traced, 1))
        return editor.before(node, "Mul", for_one, self._batch_at(node, chosen))

    def _batch_at(self, node: ir.Node, chosen: np.ndarray) -> ir.Value:
        """A vector of ones, with the batch size in the chosen place."""
        only = self._editor.before(node, "Mul", self._batch, chosen.astype(np.int64))
        return self._editor.before(node, "Add", only, (~chosen).astype(np.int64))

    def _repeat_constants(self, node: ir.Node) -> bool:
        """Such as a class token or a first state, which hold the same for each sample."""
        operands = {
            i: self._value(value) for i, value in enumerate(node.inputs) if value is not None
        }
        grown = next((seen for seen in operands.values() if seen.axis is not None), None)
        if grown is None and node.op_type == "Expand":  # Only its target shape has the batch.
            target = operands.pop(1)
            grown = _Seen(np.broadcast_to(0, target.traced), np.broadcast_to(0, target.probed))
        if grown is None or grown.axis is None:
            return False
        recurrent = node.op_type in ("GRU", "LSTM", "RNN")
        for index, (array, probed, _) in operands.items():
            if isinstance(array, list) or array.shape != probed.shape or (recurrent and index < 5):
                continue
            axis = grown.axis + array.ndim - grown.traced.ndim
            if (
                axis >= 0
                and array.shape[axis] == self._traced
                and (array == array.take([0], axis)).all()
            ):
                one = self._editor.before(node, "Gather", node.inputs[index], [0], axis=axis)
                repeats = self._batch_at(node, np.arange(array.ndim) == axis)
                node.replace_input_with(index, self._editor.before(node, "Expand", one, repeats))
        with contextlib.suppress(StepError):
            self._run(node)
            self.changed.append(node.name)
            return True
        return False


def _batch_axis(shape: Sequence[int], outer: int, batch: int) -> int:
    """The axis of a reshaped tensor that holds the batch, which `outer` elements precede.

    A batch of 1 lies between two axes. It takes an axis of size 1 if there is one. Otherwise it
    joins the next axis, unless that is the last, where features are.
    """
    starts = [math.prod(shape[:axis]) for axis in range(len(shape))]
    if exact := [
        axis for axis, start in enumerate(starts) if (start, shape[axis]) == (outer, batch)
    ]:
        return exact[0]
    axis = max((axis for axis, start in enumerate(starts) if start <= outer), default=0)
    between = batch == 1 and outer > 1 and starts[axis] == outer
    return axis - 1 if between and axis == len(shape) - 1 else axis


def refusal(node: ir.Node, fault: str) -> InputError:
    return InputError(
        f"The batch cannot be made dynamic: node {node.name!r} ({node.op_type}) {fault} "
        "Build at the model's own batch size, or export it again with a dynamic batch."
    )
