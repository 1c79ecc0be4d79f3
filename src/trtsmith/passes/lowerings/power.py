"""Pow of a float gets its exponent in the same type, which parsers before TensorRT 10.8 need."""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import lowering


@lowering("Pow")
def power(node: ir.Node, add: Form) -> ir.Value | None:
    base, exponent = node.inputs
    if not base or not exponent or not base.dtype or not base.dtype.is_floating_point():
        return None
    if base.dtype == exponent.dtype:
        return None
    return add("Pow", base, add("Cast", exponent, to=int(base.dtype)))
