"""Attention loses its guard against NaN where the mask is finite, as no row can then be NaN.

PyTorch's exporter writes both for a boolean mask. The mask's constant keeps the softmax in FP32,
and with a guard behind that, TensorRT-RTX fuses no attention.
"""

import math

import onnx_ir as ir

from trtsmith.graph.describe import ancestry
from trtsmith.graph.form import Form
from trtsmith.passes.precision.bounds import ValueBounds
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import factors, is_a, number

_MAY_OVERFLOW = ("Add", "Mul", "Sub")  # Bounds do not show that.


@rewrite(order=9, by_layer=False)
def idle_guard(choice: ir.Node, add: Form) -> bool:
    if choice.op_type != "Where" or not (shares := choice.inputs[2]):
        return False
    if _ahead(choice.inputs[0], "IsNaN") is not shares or number(choice.inputs[1]) is None:
        return False
    total = _ahead(_ahead(shares, "Cast"), "Softmax")
    if not (total and is_a(masked := total.producer(), "Add")):
        return False
    for scores, mask in (masked.inputs, masked.inputs[::-1]):
        if _is_scaled_product(_ahead(scores, "Cast")) and _is_finite(mask, choice.graph):
            return add.replace(shares)
    return False


def _ahead(value: ir.Value | None, operator: str) -> ir.Value | None:
    """Return what this operator made it of."""
    return maker.inputs[0] if value and is_a(maker := value.producer(), operator) else None


def _is_scaled_product(value: ir.Value | None) -> bool:
    tensors = factors(value)[0] if value else []
    return len(tensors) == 1 and is_a(tensors[0].producer(), "MatMul")


def _is_finite(mask: ir.Value, graph: ir.Graph | None) -> bool:
    earlier = ancestry(mask)
    steps = (n for n in graph or () if n.outputs[0] in earlier and n.op_type not in _MAY_OVERFLOW)
    return all(map(math.isfinite, ValueBounds(steps)[mask]))
