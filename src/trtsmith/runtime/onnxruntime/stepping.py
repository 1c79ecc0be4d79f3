"""One node at a time on ONNX Runtime, for passes that change a graph as they walk it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from trtsmith.runtime.onnxruntime.sessions import CPU, literal_options, reason


class StepError(Exception):
    """The node cannot take these values."""


def run_node(node: ir.Node, opsets: Mapping[str, int], feeds: Mapping[str, Any]) -> Sequence[Any]:
    """Return the values of its named outputs."""
    names = [value.name for value in node.outputs if value.name]
    inputs = [_declare(name, value) for name, value in feeds.items()]
    outputs = [onnx.ValueInfoProto(name=name) for name in names]
    graph = onnx.helper.make_graph([ir.serde.serialize_node(node)], "step", inputs, outputs)
    imports = [onnx.helper.make_opsetid(*item) for item in opsets.items()]
    model = onnx.helper.make_model(graph, opset_imports=imports, ir_version=10)
    options = literal_options()
    options.intra_op_num_threads = 1  # A pool takes longer to start than most nodes to run.
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, [CPU])
        return session.run(names, dict(feeds))
    except Exception as error:
        raise StepError(reason(error)) from error


def _declare(name: str, value: Any) -> onnx.ValueInfoProto:
    make: Any = onnx.helper.make_tensor_value_info
    if isinstance(value, list):
        make, value = onnx.helper.make_tensor_sequence_value_info, next(iter(value), np.float32())
    return make(name, onnx.helper.np_dtype_to_tensor_dtype(value.dtype), None)
