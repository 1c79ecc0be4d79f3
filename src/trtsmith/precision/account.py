"""Explaining a mixed graph: how much of its arithmetic is narrow, and why a node is not."""

import itertools
import math
from collections.abc import Collection

import ml_dtypes
import numpy as np
import onnx_ir as ir

from trtsmith.core.arrays import Arrays
from trtsmith.core.shapes import Shapes
from trtsmith.graph.describe import MOVERS
from trtsmith.onnx_runtime.probe import inner_tensors, stream_tensors, tensor_shapes

_FREE = MOVERS | {"Cast", "Shape", "Size", "ConstantOfShape"}
_SUMMING = {"Add", "Sub", "Sum", "ReduceSum", "ReduceMean", "MatMul", "Gemm", "Conv"}


def operations(node: ir.Node, shapes: Shapes) -> int:
    """Floating-point operations: two for each product summed, and else one an element."""
    sizes = [shapes.get(str(value.name), ()) if value else () for value in node.inputs]
    produced = math.prod(shapes.get(str(node.outputs[0].name), ()))
    floats = any(v and v.dtype and v.dtype.is_floating_point() for v in node.inputs)
    if node.op_type in _FREE or not floats:
        return 0
    if node.op_type == "Conv":
        return 2 * produced * math.prod(sizes[1][1:])
    if node.op_type == "ConvTranspose":
        return 2 * math.prod(sizes[0]) * math.prod(sizes[1][1:])
    if node.op_type in ("MatMul", "Gemm") and sizes[0]:
        return 2 * produced * sizes[0][0 if node.attributes.get_int("transA", 0) else -1]
    if node.op_type in ("LSTM", "GRU", "RNN"):
        return 2 * math.prod(sizes[0][:2]) * (math.prod(sizes[1]) + math.prod(sizes[2]))
    if node.op_type == "Einsum":
        equation = str(node.attributes.get_string("equation")).replace(" ", "").split("->")[0]
        terms = zip(equation.split(","), sizes, strict=False)
        axes = {
            a: n for term, shape in terms for a, n in zip(term[::-1], shape[::-1], strict=False)
        }
        return 2 * math.prod(axes.values())
    return max(produced, math.prod(sizes[0]))


def diagnose(
    model: ir.Model, names: Collection[str], inputs: Arrays, dtype: ir.DataType
) -> dict[str, str]:
    """What the FP32 values around each of these nodes say about its trouble in `dtype`."""
    limits, kind = ml_dtypes.finfo(dtype.numpy()), dtype.name.lower()
    nodes = [node for node in model.graph if node.name in names]
    touched = {value for node in nodes for value in (*node.inputs, *node.outputs)}
    wanted = [name for name, value in inner_tensors(model).items() if value in touched]
    tensors = stream_tensors(model, wanted, inputs, tensor_shapes(model, inputs))
    peaks = {
        name: float(np.abs(array).max(initial=0, where=np.isfinite(array)))
        for name, array in itertools.chain(inputs.items(), tensors)
        if array.dtype.kind == "f"
    }

    def cancels(node: ir.Node) -> bool:
        taken = [peaks.get(str(value.name), 0) for value in node.inputs if value]
        given = peaks.get(str(node.outputs[0].name), math.inf)
        return node.op_type in _SUMMING and given < max(taken, default=0) / 30

    def reason(node: ir.Node) -> str:
        near = [
            peaks[str(v.name)]
            for v in (*node.inputs, *node.outputs)
            if v and peaks.get(str(v.name))
        ]
        if near and max(near) > float(limits.max):
            return f"overflow: values reach {max(near):.3g}, beyond {kind}"
        if near and min(near) < float(limits.tiny):
            return f"underflow: values stay below {min(near):.3g}, too small for {kind}"
        if cancels(node):
            return "cancellation: its result is far smaller than its inputs"
        if any(cancels(other) for other in node.successors() if other.name in names):
            return "cancellation: the next node magnifies its rounding"
        return default

    default = f"rounding: in {kind} the output misses the tolerance"
    return dict.fromkeys(names, default) | {str(node.name): reason(node) for node in nodes}
