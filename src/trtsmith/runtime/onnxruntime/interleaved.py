"""A graph on ONNX Runtime, with some nodes of its main graph computed by functions of ours."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtsmith.core.arrays import Arrays, conform_all, describe_arrays
from trtsmith.core.shapes import any_size
from trtsmith.errors import ExecutionError
from trtsmith.graph.describe import constant, input_specs, output_specs, precision_of, values_read
from trtsmith.graph.tidy import with_outputs
from trtsmith.runtime.onnxruntime.sessions import TITLE, open_session, reason, users_graph
from trtsmith.runtime.runner import Runner

Compute = Callable[[ir.Node, list[np.ndarray | None]], Sequence[np.ndarray]]


class InterleavedRunner(Runner):
    device = TITLE

    def __init__(self, model: ir.Model, nodes: Sequence[ir.Node], compute: Compute) -> None:
        """Run a sorted graph. `compute` gives the outputs of each of these `nodes`."""
        self.inputs, self.outputs = input_specs(model), output_specs(model)
        self.profiles, self.precision = (any_size(self.inputs),), precision_of(model)
        self._model, self._own, self._compute = model, set(nodes), compute
        self._runs = [
            list(run) for _, run in itertools.groupby(model.graph, self._own.__contains__)
        ]
        self._sessions: dict[ir.Node, tuple[Any, list[str], list[str]]] = {}

    def __call__(self, inputs: Any) -> Arrays:
        known = dict(conform_all(self.inputs, inputs))

        def array(value: ir.Value | None) -> Any:
            return value and known.get(str(value.name), constant(value))

        for run in self._runs:
            if run[0] not in self._own:
                known |= self._on_the_runtime(run, known)
                continue
            for node in run:
                results = self._compute(node, list(map(array, node.inputs)))
                known.update(
                    zip((str(value.name) for value in node.outputs), results, strict=False)
                )
        return {str(value.name): array(value) for value in self._model.graph.outputs}

    def _on_the_runtime(self, run: list[ir.Node], known: Arrays) -> Arrays:
        if run[0] not in self._sessions:  # Only now are the types of its inputs known.
            self._sessions[run[0]] = self._open(run, known)
        session, taken, given = self._sessions[run[0]]
        feeds = {name: known[name] for name in taken}
        try:
            return dict(zip(given, session.run(given, feeds, None), strict=True))
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise ExecutionError(
                f"ONNX Runtime cannot run the model on {describe_arrays(feeds)}: {reason(error)} "
                "Check these sizes, and what the functions that you gave return."
            ) from error

    def _open(self, run: list[ir.Node], known: Arrays) -> tuple[Any, list[str], list[str]]:
        others = set(self._model.graph).difference(run)
        needed = {*self._model.graph.outputs, *(v for node in others for v in values_read(node))}
        given = [str(value.name) for node in run for value in node.outputs if value in needed]
        part = self._model.clone()
        values = ir.convenience.create_value_mapping(part.graph, include_subgraphs=False)
        with_outputs(part, [values[name] for name in given]).graph.inputs.clear()
        for name in (name for name in known if name in values):
            held = known[name]
            kind = (
                ir.TensorType(ir.DataType.from_numpy(held.dtype))
                if isinstance(held, np.ndarray)
                else None
            )
            fed = ir.Value(name=name, type=kind or values[name].type)
            values[name].replace_all_uses_with(fed)
            part.graph.inputs.append(fed)
        with_outputs(part, list(part.graph.outputs))
        for value in [value for value in part.graph.inputs if not value.uses()]:
            part.graph.inputs.remove(value)
        with users_graph():
            session, self.device = open_session(part, None, True, None, True)
        return session, [str(value.name) for value in part.graph.inputs], given

    def close(self) -> None:
        self._sessions.clear()
