"""DOUBLE becomes FLOAT. TensorRT would do the same without a word, where no check could see it."""

import onnx_ir as ir

from trtsmith.core.tensors import some_names
from trtsmith.graph.passes import Context
from trtsmith.passes.repairs import repair
from trtsmith.passes.repairs.retyping import bound_names, retype, values_of


@repair(order=50)
def doubles(model: ir.Model, _: Context) -> str | None:
    if not (values := set(values_of(model, ir.DataType.DOUBLE))):
        return None
    nodes = (node for value in values for node in (value.producer(), *value.consumers()) if node)
    if any(node.op_type == "BitCast" for node in nodes):  # It needs all 64 bits.
        return None
    retype(values, ir.DataType.FLOAT)
    bound = bound_names(values, model)
    also = f", also in {some_names(bound)}" if bound else ""
    return f"TensorRT has no float64, so it becomes float32{also}."
