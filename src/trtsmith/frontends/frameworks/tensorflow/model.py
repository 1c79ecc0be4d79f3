"""Keras models, SavedModels and frozen graphs. Each is exported by way of a frozen graph."""

import abc
import copy
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from trtsmith.core import trees
from trtsmith.frontends.frameworks.adapter import (
    Adapter,
    Arrays,
    Conversion,
    Declared,
    ExportJob,
    Parameters,
)
from trtsmith.frontends.frameworks.fingerprints import Step
from trtsmith.frontends.frameworks.tensorflow import graph as tensorflow_graph
from trtsmith.frontends.frameworks.tensorflow.graph import FrozenParts
from trtsmith.frontends.frameworks.tensorflow.state import ModelVariables


class _TensorFlow(Adapter):
    framework = f"TensorFlow {tf.__version__}"
    _exporter = "tf2onnx"

    def _gpu_names(self) -> list[str]:
        gpus = tf.config.list_physical_devices("GPU")
        return [tf.config.experimental.get_device_details(gpu)["device_name"] for gpu in gpus]

    @abc.abstractmethod
    def _freeze(self, job: ExportJob) -> FrozenParts: ...

    def export(self, job: ExportJob) -> Conversion:
        graph, inputs, outputs = self._freeze(job)
        (file := Path(job.path).with_suffix(".pb")).write_bytes(graph.SerializeToString())
        write = partial(tensorflow_graph.convert, str(file), inputs, outputs, job.opset)
        return Conversion(tuple(inputs), write)

    def steps(self, inputs: Arrays) -> list[Step]:
        job = ExportJob(inputs, {name: array.shape for name, array in inputs.items()})
        return tensorflow_graph.steps(self._freeze(job), list(inputs.values()))


class TensorFlowFunction(_TensorFlow):
    """A function of a dict of tensors by input name. `owner` holds its variables."""

    _place = "/CPU:0"  # A GPU would compute the reference in TF32.

    def __init__(
        self,
        function: Callable[[dict[str, Any]], Any],
        owner: Any,
        parameters: Parameters,
        output_names: tuple[str, ...] = (),
    ) -> None:
        self._function = function
        self._runs: Callable[[dict[str, Any]], Any] = self._with_state
        self._owner, self.parameters, self._output_names = owner, parameters, output_names

    def _move(self, gpu: int | None) -> None:
        self._place = "/CPU:0" if gpu is None else f"/GPU:{gpu}"
        self._runs = tf.function(self._with_state, autograph=False)  # As `predict` runs it.

    def _forward(self, inputs: Arrays) -> Any:
        with tf.device(self._place):
            tensors = {name: tf.constant(array) for name, array in inputs.items()}
            result, self._new_state = self._runs(tensors)
        return result

    def _with_state(self, tensors: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        with self._holding(self._owner, tensors) as given:
            result = self._function(given)
        return result, dict(self._new_state)

    def _state(self) -> ModelVariables:
        return ModelVariables(self._owner)

    def _weights(self) -> Iterable[np.ndarray]:
        weights = getattr(self._owner, "weights", None) or getattr(self._owner, "variables", ())
        return (np.asarray(weight.numpy()) for weight in weights)

    def _freeze(self, job: ExportJob) -> FrozenParts:
        # Tracing sorts dicts, so only the flat results cross the function's border.
        flatten = tf.autograph.experimental.do_not_convert(trees.tensors_in)

        def flat(*tensors: Any) -> Any:
            return flatten(self._with_state(dict(zip(job.axes, tensors))))  # noqa: B905

        specs = [
            tf.TensorSpec(job.axes[name], array.dtype, alias)
            for alias, (name, array) in zip(job.aliases, job.example.items(), strict=True)
        ]
        with tf.device("/CPU:0"):
            traced = tf.function(flat).get_concrete_function(*specs)
        frozen = convert_variables_to_constants_v2(
            traced, lower_control_flow=False, aggressive_inlining=True
        )
        return FrozenParts(
            frozen.graph.as_graph_def(add_shapes=True),
            [f"{spec.name}:0" for spec in specs],
            [tensor.name for tensor in frozen.outputs],
        )


class FrozenGraph(_TensorFlow):
    """A graph from its placeholders to the results that nothing reads."""

    def __init__(self, definition: Any) -> None:
        self._session = tensorflow_graph.session(definition)
        operations = self._session.graph.get_operations()
        feeds = [op.outputs[0] for op in operations if op.type == "Placeholder"]
        ends = [
            op.outputs[0]
            for op in operations
            if op.inputs and op.outputs and not any(out.consumers() for out in op.outputs)
        ]
        if not feeds or not ends:
            raise ValueError("it has no placeholder, or no result, so it is no frozen graph")
        self._frozen = FrozenParts(definition, [t.name for t in feeds], [t.name for t in ends])
        self.parameters = declare({tensor.op.name: tensor for tensor in feeds})
        self._output_names = tuple(tensor.op.name for tensor in ends)

    def _move(self, gpu: int | None) -> None:
        self._session = tensorflow_graph.session(self._frozen.graph, gpu)

    def _forward(self, inputs: Arrays) -> Any:
        feeds = {f"{name}:0": array for name, array in inputs.items()}
        return self._session.run(self._frozen.outputs, feeds)

    def _freeze(self, job: ExportJob) -> FrozenParts:
        stated = copy.deepcopy(self._frozen.graph)
        for node in stated.node:
            if node.name in job.axes and not node.attr["shape"].shape.dim:  # It may state no rank.
                node.attr["shape"].shape.CopyFrom(tf.TensorShape(job.axes[node.name]).as_proto())
                node.attr.pop("_output_shapes", None)
        return self._frozen._replace(graph=stated)


def declare(tensors: dict[str, Any]) -> Parameters:
    def one(name: str, tensor: Any) -> Declared:
        shape = tf.TensorShape(tensor.shape)
        axes = None if shape.rank is None else tuple(shape.as_list())
        return Declared(name, tf.as_dtype(tensor.dtype).name, axes)

    return Parameters(tuple(one(*item) for item in tensors.items()))
