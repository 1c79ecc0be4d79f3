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
        total = other.producer()
        for value, one in (total.inputs, total.inputs[::-1]) if is_a(total, "Add") else ():
            if number(one) == 1 and value and is_a(erf := value.producer(), "Erf"):
                inner, scale = factors(erf.inputs[0])
                if inner == [x] and math.isclose(scale, 0.5**0.5, rel_tol=2e-3):
                    return x
    return None
