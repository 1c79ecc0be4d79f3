"""Lends a model's large weights to ONNX Runtime, so that they are neither written nor parsed."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime

from trtsmith.graph import io

LEAST_MODEL_BYTES = 16 << 20
_MOST_MODEL_BYTES = 1 << 30  # ONNX Runtime may copy what it is lent, while it maps a file.
_LEAST_BYTES = 64 << 10  # Shape inference reads smaller ones, which must stay in the graph.
_NO_FILE = "lent weights"
_TYPES = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT8, ir.DataType.UINT8


class Loan(NamedTuple):
    graph: bytes  # It names the lent weights as external data.
    weights: dict[str, Any]  # They must live as long as the session.


def lend(source: ir.Model) -> Loan | None:
    """Take the weights out of a copy of the model. None if that would gain little."""
    suits = LEAST_MODEL_BYTES <= io.weight_bytes(source) <= _MOST_MODEL_BYTES
    if not suits or any(True for _ in source.graph.subgraphs()):
        return None
    model, weights, kept_bytes = source.clone(), {}, 0
    for name, value in model.graph.initializers.items():
        if (tensor := value.const_value) is None:
            continue
        at_an_edge = value.is_graph_input() or value.is_graph_output()
        if tensor.nbytes >= _LEAST_BYTES and tensor.dtype in _TYPES and not at_an_edge:
            array = np.require(tensor.numpy(), requirements=("C", "A"))
            weights[name] = onnxruntime.OrtValue.ortvalue_from_numpy(array)
            value.const_value = ir.ExternalTensor(
                _NO_FILE, 0, tensor.nbytes, tensor.dtype, shape=ir.Shape(array.shape), name=name
            )
        elif (kept_bytes := kept_bytes + tensor.nbytes) > io.SCRATCH_INLINE_LIMIT:
            return None
        elif isinstance(tensor, ir.ExternalTensor):
            value.const_value = ir.tensor(tensor.numpy(), tensor.dtype, name)
    if [file.name for file in io.weight_files(model)] != [_NO_FILE]:
        return None
    return Loan(ir.serde.serialize_model(model).SerializeToString(), weights)
