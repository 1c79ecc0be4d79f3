"""The floored remainder of floats follows from the truncated one. INT8 is computed in INT32."""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.graph.terms import INT32, is_typed, operands
from trtsmith.passes.lowerings import lowering


@lowering("Mod")
def modulo(node: ir.Node, add: Form) -> ir.Value | None:
    a, b = operands(node, add.wide, 2)
    if not is_typed(node):
        return None
    truncates = node.attributes.get_int("fmod", 0)
    if a.dtype == ir.DataType.INT8:
        return a.to(INT32).op("Mod", b.to(INT32), fmod=truncates).to(a.dtype).value
    if truncates or not a.dtype.is_floating_point():
        return None
    rest = a.where((a.op("Abs") < np.inf) & b.op("Abs").equals(np.inf), a.op("Mod", b, fmod=1))
    return (rest + b).where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest).value
