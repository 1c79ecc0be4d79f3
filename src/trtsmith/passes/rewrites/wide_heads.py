"""Attention with heads of over 192 values, as in Gemma, stays two products and a softmax.

TensorRT-RTX's kernel for the whole takes several times as long there, unless the keys are many.
"""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.graph.rounding import NARROW
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import is_a
from trtsmith.passes.rewrites.summing import uncast
from trtsmith.passes.workarounds.fences import negated_twice

_WIDTHS = range(193, 257)  # RTX fuses no wider heads.
_MOST_KEYS = 1024


@rewrite(order=205, by_layer=False)
def wide_heads(node: ir.Node, add: Form) -> ir.Value | None:
    if node.op_type != "MatMul" or node.outputs[0].dtype not in NARROW:
        return None
    shares, values = node.inputs
    if not (shares and values and values.shape and _is_softmax(shares)):
        return None
    if len(values.shape) < 3 or not isinstance(keys := values.shape[-2], int):
        return None
    if keys > _MOST_KEYS or values.shape[-1] not in _WIDTHS:
        return None
    return add("MatMul", negated_twice(shares, add), values)


def _is_softmax(shares: ir.Value) -> bool:
    """PyTorch puts zeros in the place of a row that is all masked."""
    if is_a(node := uncast(shares).producer(), "Where"):
        node = uncast(node.inputs[2]).producer()
    return is_a(node, "Softmax")
