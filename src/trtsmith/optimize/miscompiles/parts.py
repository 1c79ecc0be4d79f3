"""Cuts parts out of a graph, each with the inputs that it gets inside the whole."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from trtsmith.core.arrays import Arrays
from trtsmith.core.shapes import Profile, Range, Shapes, corner
from trtsmith.errors import ExecutionError
from trtsmith.graph.describe import is_float, values_read
from trtsmith.graph.edit import Editor
from trtsmith.graph.tidy import drop_unused
from trtsmith.runtime.onnxruntime.probe import cut_at, inner_tensors, tensor_shapes
from trtsmith.runtime.onnxruntime.runner import OnnxRunner


@dataclass(frozen=True, eq=False)
class Part:
    """A graph, the one profile to build it for, and a call to try it on."""

    graph: ir.Model
    profile: Profile
    inputs: Arrays

    def with_graph(self, graph: ir.Model) -> "Part":
        return replace(self, graph=graph)

    def emulate(self) -> Arrays:
        return OnnxRunner(self.graph, literal=True)(self.inputs)

    def up_to(self, names: Iterable[str]) -> "Part":
        """Return the part that computes these tensors."""
        return _trimmed(cut_at(self.graph, names), self.profile, self.inputs)

    @functools.cached_property
    def joints(self) -> Profile:
        """The tensors at which a part may begin, with the ranges that the profile gives them.

        They are the floats that depend on an input. Integers may be shapes, and stay computed.
        """
        varying = set(self.graph.graph.inputs)
        for node in self.graph.graph:
            if not varying.isdisjoint(values_read(node)):
                varying.update(node.outputs)
        tensors = inner_tensors(self.graph)
        names = [name for name, value in tensors.items() if value in varying and is_float(value)]
        try:
            low, best, high = self._shapes_at_corners()
        except ExecutionError:  # Sizes depend on values, which repeating the call's does not give.
            return {}
        names = [name for name in names if len(low[name]) == len(best[name]) == len(high[name])]
        ranges = {name: tuple(map(Range, low[name], best[name], high[name])) for name in names}
        return {n: axes for n, axes in ranges.items() if all(a.min <= a.opt <= a.max for a in axes)}

    def _shapes_at_corners(self) -> list[Shapes]:
        @functools.cache
        def inner_shapes(shapes: tuple) -> Shapes:
            resized = {name: np.resize(self.inputs[name], shape) for name, shape in shapes}
            return tensor_shapes(self.graph, resized)

        corners = (corner(self.profile, which) for which in ("min", "opt", "max"))
        return [inner_shapes(tuple(shapes.items())) for shapes in corners]

    def sections(self, spans: Sequence[range]) -> list["Part"]:
        """Return the parts that these runs of nodes make. The emulation gives their inputs."""
        graphs = [graph for span in spans if (graph := self._section(span))]
        read = {str(value.name) for graph in graphs for value in graph.graph.inputs}
        names = sorted(read.difference(self.inputs))
        inputs = self.inputs | (self.up_to(names).emulate() if names else {})
        return [_trimmed(graph, self.profile | self.joints, inputs) for graph in graphs]

    def _section(self, span: range) -> ir.Model | None:
        nodes = list(self.graph.graph)
        later = {value for node in nodes[span.stop :] for value in values_read(node)}
        given = [value for node in nodes[span.start : span.stop] for value in node.outputs]
        readable = inner_tensors(self.graph)
        names = [
            str(value.name)
            for value in given
            if (value in later and value.name in self.joints)
            or (value.is_graph_output() and value.name in readable)
        ]
        if not names:
            return None
        model = cut_at(self.graph, names)
        earlier = {value.name for node in nodes[: span.start] for value in node.outputs}
        for name, value in inner_tensors(model).items():
            if name in earlier and name in self.joints:
                _feed(model, value, self.joints[name])
        drop_unused(model)
        _drop_unread_inputs(model)
        narrow = [value.name for value in model.graph.inputs if value.dtype == ir.DataType.BFLOAT16]
        Editor(model).bind_as(
            model.graph, narrow, ir.DataType.FLOAT
        )  # As the emulation gives them.
        return model


def _feed(model: ir.Model, value: ir.Value, axes: Sequence[Range]) -> None:
    """Let an input take the place of a computed tensor."""
    shape = ir.Shape([axis.min if axis.min == axis.max else None for axis in axes])
    fed = ir.Value(name=value.name, type=value.type, shape=shape)
    value.replace_all_uses_with(fed)
    value.name = f"{value.name}/replaced"
    model.graph.inputs.append(fed)


def _drop_unread_inputs(model: ir.Model) -> None:
    for value in list(model.graph.inputs):
        if not value.uses() and not value.is_graph_output():
            model.graph.inputs.remove(value)


def _trimmed(model: ir.Model, profile: Profile, inputs: Arrays) -> Part:
    _drop_unread_inputs(model)
    names = [str(value.name) for value in model.graph.inputs]
    return Part(model, {name: profile[name] for name in names}, {n: inputs[n] for n in names})
