"""A user's PyTorch function for nodes of an ONNX graph: it runs, and it is exported."""

import contextlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from trtsmith.core.arrays import Arrays, describe_arrays
from trtsmith.core.files import scratch_folder
from trtsmith.errors import BuildError, ExecutionError, InputError
from trtsmith.frontends.frameworks.adapter import ExportJob
from trtsmith.frontends.frameworks.host import FrameworkError
from trtsmith.frontends.frameworks.opening import LiveFunction, Origin
from trtsmith.frontends.sources.exported import make_standard
from trtsmith.frontends.sources.hosting import Host
from trtsmith.graph.io import read_model

OPSET = 18
Operands = Sequence[np.ndarray | None]


class NodeFunction:
    def __init__(
        self, given: Origin | LiveFunction, python: str | None, stack: contextlib.ExitStack
    ) -> None:
        self._host = stack.enter_context(contextlib.closing(Host(given, None, python, {})))
        self._folder = stack.enter_context(scratch_folder())
        self._exported: dict[str, ir.Model] = {}

    def _bind(self, node: ir.Node, operands: Operands) -> Arrays:
        names = [None if each is None else f"input_{i}" for i, each in enumerate(operands)]
        self._host.call("bind", names, _attributes(node))
        return {n: a for n, a in zip(names, operands, strict=True) if n and a is not None}

    def run(self, node: ir.Node, operands: Operands) -> list[np.ndarray]:
        inputs = self._bind(node, operands)
        try:
            results = list(self._host.call("run", inputs).values())
        except FrameworkError as failure:
            raise ExecutionError(
                f"The function that you gave for node {node.name!r} ({node.op_type}) fails on "
                f"{describe_arrays(inputs)}. {failure} It must take the node's inputs in order, "
                f"and its attributes ({', '.join(node.attributes) or 'none'}) as keywords."
            ) from failure
        if any(v.uses() or v.is_graph_output() for v in node.outputs[len(results) :]):
            raise InputError(
                f"Node {node.name!r} ({node.op_type}) has {len(node.outputs)} outputs, and the "
                f"function that you gave for it returns {len(results)}. Return a tuple of all."
            )
        return results

    def export(self, node: ir.Node, operands: Operands) -> ir.Model:
        """Export it for this node. An axis is dynamic unless the graph shows its size."""
        inputs, values = self._bind(node, operands), filter(None, node.inputs)
        axes = {
            name: tuple(
                size if value.shape is not None and value.shape.is_static(axis) else None
                for axis, size in enumerate(array.shape)
            )
            for (name, array), value in zip(inputs.items(), values, strict=True)
        }
        settings = {name: np.asarray(each).tolist() for name, each in _attributes(node).items()}
        key = repr([axes, settings, [(array.dtype, array.shape) for array in inputs.values()]])
        if key not in self._exported:
            self._exported[key] = self._export(node, inputs, axes)
        return self._exported[key].clone()

    def _export(self, node: ir.Node, inputs: Arrays, axes: Any) -> ir.Model:
        failures = []
        for exporter in self._host.call("exporters", None):
            path = Path(tempfile.mkdtemp(dir=self._folder), "function.onnx")
            try:
                done = self._host.call(
                    "export", ExportJob(inputs, axes, exporter, OPSET, str(path))
                )
            except (FrameworkError, BuildError) as failure:
                failures.append(f"{exporter}: {failure}")
                continue
            make_standard(body := read_model(path), exporter, None)
            found = {value.name: value for value in body.graph.inputs}
            body.graph.inputs.clear()  # An exporter drops an unused input.
            body.graph.inputs.extend(
                found.get(name) or ir.val(name, ir.DataType.from_numpy(array.dtype))
                for name, array in zip(done.inputs, inputs.values(), strict=True)
            )
            return body
        raise InputError(
            "\n".join([f"The function for node {node.name!r} cannot be exported.", *failures])
            + "\nWrite it with other operations, or give an ONNX function."
        )


def _attributes(node: ir.Node) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, ir.TensorProtocol):
            return value.numpy()
        return list(map(plain, value)) if isinstance(value, list | tuple) else value

    return {name: plain(attribute.value) for name, attribute in node.attributes.items()}
