"""A LayerNorm ahead of self-attention and its projections work on [tokens, N, channels].

TensorRT-RTX wants that order there. A norm's kernel can read in any order but not write so, and a
Transpose behind it takes a second kernel.
"""

import onnx_ir as ir

from trtsmith.graph.describe import constant, sizes_of
from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.row_norms import layer_norm


@rewrite(order=183, by_layer=False)
def tokens_first(norm: ir.Node, add: Form) -> bool:
    if not layer_norm(norm) or len(shape := sizes_of(norm.outputs[0])) != 3 or 1 in shape[:2]:
        return False
    steps = [norm]
    for step in steps:
        steps += filter(_keeps_rows, step.successors())
    heads = [each for step in steps for each in step.successors() if _cuts_heads(each)]
    if len(heads) != 3:
        return False
    swapped = {norm.inputs[0]: _swapped(add, norm.inputs[0])}
    for step in steps:
        at, settings = add.at(step), dict(step.attributes)
        result = at(step.op_type, *(swapped.get(each, each) for each in step.inputs), **settings)
        add.editor.replace(step, restored := _swapped(at, result))
        swapped[restored] = result
    for cut in heads:
        at, row, width = add.at(cut), sizes_of(cut.inputs[0])[-1], sizes_of(cut.outputs[0])[-1]
        apart = _swapped(at, at("Reshape", swapped[cut.inputs[0]], [0, 0, row // width, width]))
        add.editor.replace(cut, at("Reshape", apart, cut.inputs[1], **cut.attributes))
    return True


def _swapped(add: Form, value: ir.Value | None) -> ir.Value:
    return add("Transpose", value, perm=[1, 0, *range(2, len(sizes_of(value)))])


def _keeps_rows(node: ir.Node) -> bool:
    """It is a product with weights, a scale or a shift."""
    if node.domain or node.op_type not in ("Add", "MatMul", "Mul"):
        return False
    stored = [array for array in map(constant, node.inputs) if array is not None]
    if node.op_type == "MatMul":
        return constant(node.inputs[0]) is None and [each.ndim for each in stored] == [2]
    return len(stored) == 1 and stored[0].ndim < 2


def _cuts_heads(node: ir.Node) -> bool:
    """The count of heads may be left open."""
    if node.op_type != "Reshape" or len(after := sizes_of(node.outputs[0])) != 4:
        return False
    row, (count, width) = sizes_of(node.inputs[0])[-1], after[2:]
    return isinstance(row, int) and isinstance(width, int) and not row % width and count != row
