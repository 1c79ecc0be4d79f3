"""Explaining a mixed graph: how much of its arithmetic is narrow, and why a node is not."""

import math
from collections.abc import Collection, Mapping

import ml_dtypes
import onnx_ir as ir

from trtsmith.core.shapes import Shapes
from trtsmith.graph.describe import MOVERS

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
    nodes: Collection[ir.Node], peaks: Mapping[str, float], dtype: ir.DataType
) -> dict[str, str]:
    """Return the nodes whose FP32 values show trouble in `dtype`, each with the reason.

    `peaks` are the tensors' largest magnitudes.
    """
    limits, kind = ml_dtypes.finfo(dtype.numpy()), dtype.name.lower()

    def cancels(node: ir.Node) -> bool:
        taken = [peaks.get(str(value.name), 0) for value in node.inputs if value]
        given = peaks.get(str(node.outputs[0].name), math.inf)
        return node.op_type in _SUMMING and given < max(taken, default=0) / 30

    def reason(node: ir.Node) -> str | None:
        sizes = (peaks.get(str(v.name), 0) for v in (*node.inputs, *node.outputs) if v)
        near = [size for size in sizes if size]
        if near and max(near) > float(limits.max):
            return f"overflow: values reach {max(near):.3g}, beyond {kind}"
        if near and min(near) < float(limits.tiny):
            return f"underflow: values stay below {min(near):.3g}, too small for {kind}"
        if cancels(node):
            return "cancellation: its result is far smaller than its inputs"
        if any(map(cancels, node.successors())):
            return "cancellation: the next node magnifies its rounding"
        return None

    return {str(node.name): words for node in nodes if (words := reason(node))}
