"""Frozen TensorFlow graphs: looking into them, and converting them with tf2onnx."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trtsmith.frontends.frameworks.adapter import require
from trtsmith.frontends.frameworks.fingerprints import Step, fingerprints

OPSET = 18


class FrozenParts(NamedTuple):
    graph: Any  # A GraphDef.
    inputs: list[str]
    outputs: list[str]


def read(path: str) -> Any:
    return require("tensorflow").compat.v1.GraphDef.FromString(Path(path).read_bytes())


def session(definition: Any, gpu: int | None = None) -> Any:
    tf = require("tensorflow")
    for node in definition.node:
        node.device = ""
    with tf.Graph().as_default() as graph, graph.device(None if gpu is None else f"/GPU:{gpu}"):
        tf.import_graph_def(definition, name="")
    devices = {"GPU": 0} if gpu is None else {}
    config = tf.compat.v1.ConfigProto(allow_soft_placement=True, device_count=devices)
    return tf.compat.v1.Session(graph=graph, config=config)


def steps(frozen: FrozenParts, arrays: list[np.ndarray]) -> list[Step]:
    with session(frozen.graph) as runner:
        graph, live, watched = runner.graph, set(frozen.inputs), []
        for op in graph.get_operations():  # What depends on no input is a weight.
            if any(tensor.name in live for tensor in op.inputs) and graph.is_fetchable(op):
                live.update(tensor.name for tensor in op.outputs)
                watched.append(op)
        names = [name for name in live if graph.get_tensor_by_name(name).dtype.is_floating]
        seen = runner.run(names, dict(zip(frozen.inputs, arrays, strict=True)))
    prints = {name: fingerprints([np.asarray(a)]) for name, a in zip(names, seen, strict=True)}

    def of(tensors: Any) -> list[Any]:
        return [each for tensor in tensors for each in prints.get(tensor.name, [])]

    return [Step(op.name, op.type, of(op.inputs), of(op.outputs[:1])) for op in watched]


def convert(file: str, inputs: list[str], outputs: list[str], opset: int | None, path: str) -> None:
    converter, graph = require("tf2onnx.convert"), read(file)
    for nodes in (graph.node, *(function.node_def for function in graph.library.function)):
        _spell_out_erfc(nodes, in_function=nodes is not graph.node)
    _allow_inlining(graph)
    converter.from_graph_def(
        graph, input_names=inputs, output_names=outputs, opset=opset or OPSET, output_path=path
    )


def _allow_inlining(graph: Any) -> None:
    """tf2onnx cannot look into a function for XLA, such as Keras makes of a grouped convolution."""
    functions = graph.library.function
    for each in (*graph.node, *functions, *(node for f in functions for node in f.node_def)):
        for mark in ("_XlaMustCompile", "_noinline"):
            each.attr.pop(mark, None)


def _spell_out_erfc(nodes: Any, in_function: bool) -> None:
    # GELU uses it. ONNX has no such operator, and tf2onnx writes it all the same.
    tf = require("tensorflow")
    for node in [node for node in nodes if node.op == "Erfc"]:
        kind = node.attr["T"]
        one = nodes.add(name=f"{node.name}/one", op="Const", attr={"dtype": kind})
        one.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(1.0, tf.as_dtype(kind.type)))
        erf = nodes.add(name=f"{node.name}/erf", op="Erf", input=node.input, attr={"T": kind})
        node.op = "Sub"
        node.input[:] = one.name, erf.name
        if in_function:  # There, a reader names the op's result.
            node.input[:] = f"{one.name}:output:0", f"{erf.name}:y:0"
            old, new = f"{node.name}:y:0", f"{node.name}:z:0"
            for reader in nodes:
                reader.input[:] = [new if name == old else name for name in reader.input]
