"""A 16-bit GELU takes its tanh form, in FP16 within 3e-4 of it.

An Erf can take longer than the layer that it is fused into. The GPU has an instruction for tanh.
"""

import math

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.graph.rounding import NARROW
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import factors, is_a, number

# The best fit among FP16's numbers. The usual ones add twice the error to trained transformers.
_CUBIC, _SLOPE = 0.043518, 0.7998


@rewrite(order=140, by_layer=False, approximates=True)
def tanh_gelu(node: ir.Node, add: Form) -> ir.Value | None:
    if (x := _gelu_input(node)) is None or x.dtype not in NARROW:
        return None
    cubic, slope, half, one = (np.array(n, x.dtype.numpy()) for n in (_CUBIC, _SLOPE, 0.5, 1))
    cube = add("Mul", add("Mul", x, x), x)
    bent = add("Tanh", add("Mul", add("Add", x, add("Mul", cube, cubic)), slope))
    return add("Mul", add("Mul", x, half), add("Add", bent, one))


def _gelu_input(node: ir.Node) -> ir.Value | None:
    """Return x, if the node gives x * (erf(x / sqrt(2)) + 1) / 2, in any order."""
    if node.op_type == "Gelu" and node.attributes.get_string("approximate", "none") == "none":
        return node.inputs[0]
    tensors, scale = factors(node.outputs[0])
    if len(tensors) != 2 or scale != 0.5:
        return None
    for x, other in (tensors, tensors[::-1]):
        if found := _one_plus_erf(other.producer()):
            inner, scale = factors(found[0])
            if len(inner) == 1 and is_a(negation := inner[0].producer(), "Neg"):
                inner, scale = [negation.inputs[0]], -scale
            if inner == [x] and math.isclose(scale * found[1], 0.5**0.5, rel_tol=2e-3):
                return x
    return None


def _one_plus_erf(node: ir.Node | None) -> tuple[ir.Value, int] | None:
    """Return the Erf's argument and its sign. TensorFlow has 1 - erf(-t) for 1 + erf(t)."""
    if is_a(node, "Add"):
        orders, sign = [node.inputs, node.inputs[::-1]], 1
    elif is_a(node, "Sub"):
        orders, sign = [node.inputs], -1
    else:
        return None
    for one, value in orders:
        if number(one) == 1 and value and is_a(erf := value.producer(), "Erf"):
            return erf.inputs[0], sign
    return None
