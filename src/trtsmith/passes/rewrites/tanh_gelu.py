"""A 16-bit GELU after a matrix product takes its tanh form, in FP16 within 3e-4 of it.

TensorRT-RTX fuses either form into the product. There an Erf can take longer than the product,
while the GPU has an instruction for tanh.
"""

import math
from typing import Any, TypeGuard

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite

_NARROW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
# The best fit among FP16's numbers. The usual ones add twice the error to trained transformers.
_CUBIC, _SLOPE = 0.043518, 0.7998


@rewrite(order=140, by_layer=False)
def tanh_gelu(node: ir.Node, add: Form) -> ir.Value | None:
    if (x := _gelu_input(node)) is None or x.dtype not in _NARROW or not _is_product(x):
        return None
    cubic, slope, half, one = (np.array(n, x.dtype.numpy()) for n in (_CUBIC, _SLOPE, 0.5, 1))
    cube = add("Mul", add("Mul", x, x), x)
    bent = add("Tanh", add("Mul", add("Add", x, add("Mul", cube, cubic)), slope))
    return add("Mul", add("Mul", x, half), add("Add", bent, one))


def _gelu_input(node: ir.Node) -> ir.Value | None:
    """Return x, if the node gives x * (erf(x / sqrt(2)) + 1) / 2, in any order."""
    if node.op_type == "Gelu" and node.attributes.get_string("approximate", "none") == "none":
        return node.inputs[0]
    factors, scale = _factors(node.outputs[0])
    if len(factors) != 2 or scale != 0.5:
        return None
    for x, other in (factors, factors[::-1]):
        total = other.producer()
        for value, one in (total.inputs, total.inputs[::-1]) if _is(total, "Add") else ():
            if _number(one) == 1 and value and _is(erf := value.producer(), "Erf"):
                inner, scale = _factors(erf.inputs[0])
                if inner == [x] and math.isclose(scale, 0.5**0.5, rel_tol=2e-3):
                    return x
    return None


def _factors(value: ir.Value, depth: int = 2) -> tuple[list[ir.Value], float]:
    """Split a product into its tensors and the number that scales them."""
    if (number := _number(value)) is not None:
        return [], number
    node = value.producer()
    if depth and _is(node, "Div") and (divisor := _number(node.inputs[1])):
        tensors, scale = _factors(node.inputs[0], depth - 1)
        return tensors, scale / divisor
    if depth and _is(node, "Mul"):
        (left, a), (right, b) = (_factors(each, depth - 1) for each in node.inputs)
        return left + right, a * b
    return [value], 1.0


def _number(value: ir.Value | None) -> float | None:
    array = constant(value)
    return float(array.item()) if array is not None and array.size == 1 and array.ndim < 2 else None


def _is(node: ir.Node | None, operator: str) -> TypeGuard[Any]:
    return node is not None and node.op_type == operator


def _is_product(value: ir.Value) -> bool:
    node = value.producer()
    makers = node.predecessors() if _is(node, "Add") else [node]
    return any(_is(each, "MatMul") or _is(each, "Gemm") for each in makers)
