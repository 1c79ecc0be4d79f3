"""Attention with heads of over 192 values, as in Gemma, stays two products and a softmax.

TensorRT-RTX's kernel for the whole takes several times as long there, unless the keys are many.
The queries of a group of heads become rows of one product, so no keys or values are repeated.
"""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.graph.rounding import NARROW
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import is_a
from trtsmith.passes.rewrites.convolution import fixed_sizes
from trtsmith.passes.rewrites.summing import before_repeating, before_transpose, uncast
from trtsmith.passes.workarounds.fences import negated_twice

_WIDTHS = range(193, 257)  # RTX fuses no wider heads.
_MOST_KEYS = 1024


@rewrite(order=205, by_layer=False)
def wide_heads(node: ir.Node, add: Form) -> ir.Value | None:
    if node.op_type != "MatMul" or node.outputs[0].dtype not in NARROW:
        return None
    left, right = node.inputs
    assert left and right
    if _is_softmax(left) and _is_wide(right):
        shares, values = negated_twice(left, add), before_repeating(right)
        by_groups = values and _by_groups(add, shares, values)
        return by_groups or add("MatMul", shares, right)
    keys = before_transpose(right)
    if keys and _is_wide(keys) and (held := before_repeating(keys)):
        return _by_groups(add, left, add("Transpose", held, perm=[0, 1, 3, 2]))
    return None


def _by_groups(add: Form, left: ir.Value, right: ir.Value) -> ir.Value | None:
    """Multiply as if the heads on the right were repeated, for the node of `add`."""
    given, wanted = (fixed_sizes(each) or () for each in (add.node.inputs[0], add.node.outputs[0]))
    groups = (fixed_sizes(right) or (0,))[0]
    if not (len(given) == len(wanted) == 3 and given[0] == wanted[0] and groups and all(wanted)):
        return None
    rows = add("Reshape", left, [0, groups, given[0] * given[1] // groups, given[2]])
    return add("Reshape", add("MatMul", rows, right), [0, *wanted])


def _is_wide(held: ir.Value) -> bool:
    *_, keys, width = (None, None, *(fixed_sizes(held) or ()))
    return keys is not None and keys <= _MOST_KEYS and width in _WIDTHS


def _is_softmax(shares: ir.Value) -> bool:
    """PyTorch puts zeros in the place of a row that is all masked."""
    if is_a(node := uncast(shares).producer(), "Where"):
        node = uncast(node.inputs[2]).producer()
    return is_a(node, "Softmax")
