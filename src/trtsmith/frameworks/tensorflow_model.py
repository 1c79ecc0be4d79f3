"""Keras models, SavedModels and frozen graphs. Each is exported by way of a frozen graph."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from trtsmith.core import trees
from trtsmith.errors import UnavailableError
from trtsmith.frameworks import tensorflow_graph
from trtsmith.frameworks.adapter import Adapter, Arrays, Axes, Declared, Export, digest_of
from trtsmith.frameworks.fingerprints import Step
from trtsmith.frameworks.tensorflow_graph import Frozen


class _TensorFlow(Adapter):
    framework = f"TensorFlow {tf.__version__}"
    _place = "/CPU:0"  # A GPU would compute the reference in TF32.

    def use_gpu(self, index: int | None) -> None:
        gpus = tf.config.list_physical_devices("GPU")
        if (index or 0) < len(gpus):
            self._place = f"/GPU:{index or 0}"
            self.device = tf.config.experimental.get_device_details(gpus[index or 0])["device_name"]
        elif index is not None:
            raise UnavailableError(f"TensorFlow cannot use GPU {index}. Choose --device cpu.")
        self.use_cpu()

    def _freeze(self, example: Arrays, axes: Axes) -> Frozen:
        raise NotImplementedError

    def exporters(self, opset: int | None) -> list[str]:
        return ["tf2onnx"]

    def export(
        self, exporter: str, example: Arrays, axes: Axes, opset: int | None, path: str
    ) -> Export:
        graph, inputs, outputs = self._freeze(example, axes)
        (file := Path(path).with_suffix(".pb")).write_bytes(graph.SerializeToString())
        return Export(tuple(inputs), tensorflow_graph.convert, (str(file), inputs, outputs, opset))

    def steps(self, inputs: Arrays) -> list[Step]:
        axes: Axes = {name: array.shape for name, array in inputs.items()}
        return tensorflow_graph.steps(self._freeze(inputs, axes), list(inputs.values()))


class TensorFlowFunction(_TensorFlow):
    """`function` takes a dict of tensors by input name. `owner` holds its variables."""

    def __init__(
        self,
        function: Callable[[dict[str, Any]], Any],
        owner: Any,
        inputs: tuple[Declared, ...],
        output_names: tuple[str, ...] = (),
    ) -> None:
        self._function = self._runs = function
        self._owner, self.inputs, self._output_names = owner, inputs, output_names

    def use_cpu(self) -> None:
        self._runs = tf.function(self._function, autograph=False)  # As `predict` runs it.

    def _forward(self, inputs: Arrays) -> Any:
        with tf.device(self._place):
            return self._runs({name: tf.constant(array) for name, array in inputs.items()})

    def digest(self) -> str:
        weights = getattr(self._owner, "weights", None) or getattr(self._owner, "variables", ())
        return digest_of(np.asarray(weight.numpy()) for weight in weights)

    def _freeze(self, example: Arrays, axes: Axes) -> Frozen:
        from tensorflow.python.framework.convert_to_constants import (
            convert_variables_to_constants_v2,
        )

        # Tracing sorts dicts, so only the flat results cross the function's border.
        flatten = tf.autograph.experimental.do_not_convert(
            lambda result: list(trees.flatten(result, trees.dotted)[1].values())
        )

        def flat(*tensors: Any) -> Any:
            return flatten(self._function(dict(zip(example, tensors))))  # noqa: B905

        specs = [
            tf.TensorSpec(axes[name], array.dtype, f"trtsmith_input_{index}")
            for index, (name, array) in enumerate(example.items())
        ]
        with tf.device("/CPU:0"):
            traced = tf.function(flat).get_concrete_function(*specs)
        frozen = convert_variables_to_constants_v2(
            traced, lower_control_flow=False, aggressive_inlining=True
        )
        return Frozen(
            frozen.graph.as_graph_def(add_shapes=True),
            [f"{spec.name}:0" for spec in specs],
            [tensor.name for tensor in frozen.outputs],
        )


class FrozenGraph(_TensorFlow):
    """Its inputs are its placeholders, and its outputs the results that nothing reads."""

    def __init__(self, definition: Any) -> None:
        graph = tensorflow_graph.imported(definition)
        operations = graph.get_operations()
        feeds = [op.outputs[0] for op in operations if op.type == "Placeholder"]
        ends = [
            op.outputs[0]
            for op in operations
            if op.inputs and op.outputs and not any(out.consumers() for out in op.outputs)
        ]
        if not feeds or not ends:
            raise ValueError("it has no placeholder, or no result, so it is no frozen graph")
        self._frozen = Frozen(definition, [t.name for t in feeds], [t.name for t in ends])
        self.inputs = tuple(declare(tensor.op.name, tensor) for tensor in feeds)
        self._output_names = tuple(tensor.op.name for tensor in ends)
        self._session = tensorflow_graph.session(graph)

    def use_cpu(self) -> None:
        gpu = None if self._place == "/CPU:0" else self._place
        self._session = tensorflow_graph.session(
            tensorflow_graph.imported(self._frozen.graph, gpu), use_gpu=gpu is not None
        )

    def _forward(self, inputs: Arrays) -> Any:
        feeds = {f"{name}:0": array for name, array in inputs.items()}
        return self._session.run(self._frozen.outputs, feeds)

    def _freeze(self, example: Arrays, axes: Axes) -> Frozen:
        stated = tf.compat.v1.GraphDef()
        stated.CopyFrom(self._frozen.graph)
        for node in stated.node:
            if node.name in axes and not node.attr["shape"].shape.dim:  # It may state no rank.
                node.attr["shape"].shape.CopyFrom(tf.TensorShape(axes[node.name]).as_proto())
                node.attr.pop("_output_shapes", None)
        return self._frozen._replace(graph=stated)


def declare(name: str, tensor: Any) -> Declared:
    shape = tf.TensorShape(tensor.shape)
    axes = None if shape.rank is None else tuple(shape.as_list())
    return Declared(name, tf.as_dtype(tensor.dtype).name, axes)
