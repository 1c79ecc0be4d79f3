"""Attention of one query, as in a step that generates, is written as sums.

TensorRT-RTX's own kernel for it gives each head one multiprocessor, and so leaves most idle.
Large values that lie with their tokens first are left to it, as sums across the memory are slow.
"""

import math

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.summing import (
    SUMMED,
    before_repeating,
    before_transpose,
    in_fp32,
    shaped_like,
    uncast,
)

_LARGE = 1 << 20  # Values.
_SHORT = 512  # Keys. One warp reads so many.
_AHEAD_OF_SOFTMAX = ("Add", "Cast", "Div", "Mul")
_MOST_STEPS = 5


@rewrite(order=200, by_layer=False)
def single_query(node: ir.Node, add: Form) -> ir.Value | None:
    if not _has_one_query(node):
        return None
    shares, values = node.inputs
    assert shares and values and values.shape
    softmax = uncast(shares).producer()
    if not (softmax and softmax.op_type == "Softmax"):
        return None
    turned = before_transpose(uncast(before_repeating(uncast(values)) or values))
    sizes = values.shape.numpy()
    is_large = math.prod(sizes) > _LARGE
    if softmax.attributes.get_int("axis", -1) not in (-1, 3) or (is_large and not turned):
        return None
    if not (product := _product_ahead(softmax.inputs[0])):
        return None
    _score_by_sums(product, add.at(product))
    if not turned:
        column = add("Reshape", in_fp32(add, shares), [*sizes[:-1], 1])
        return shaped_like(add, _sums(add, column, values, axis=-2), node)
    assert softmax.inputs[0] and turned.shape
    (rows, heads, length, width), groups = sizes, turned.shape.numpy()[1]
    if groups != heads:
        repeats = [rows, groups, heads // groups, width, length]
        turned = add("Expand", add("Unsqueeze", turned, [2]), repeats)
        turned = add("Reshape", turned, [rows, heads, width, length])
    scores = in_fp32(add, softmax.inputs[0])
    if length <= _SHORT and not is_large:  # Each sum has its own softmax, which saves a kernel.
        scores = add("Expand", scores, [rows, heads, width, length])
    # RTX would divide each share again for each of the values that it meets.
    most = (
        add("ReduceMax", scores, [-1]) if add.opset >= 18 else add("ReduceMax", scores, axes=[-1])
    )
    weights = add("Exp", add("Sub", scores, most))
    total = add("Div", _sums(add, weights, turned), add("ReduceSum", weights, [-1]))
    return shaped_like(add, total, node)


def _score_by_sums(product: ir.Node, add: Form) -> None:
    query, keys = product.inputs
    assert query and keys
    rows = before_transpose(uncast(keys)) or add("Transpose", keys, perm=[0, 1, 3, 2])
    add.editor.replace(product, shaped_like(add, _sums(add, query, rows), product))


def _sums(add: Form, left: ir.Value, right: ir.Value, axis: int = -1) -> ir.Value:
    return add("ReduceSum", add("Mul", in_fp32(add, left), in_fp32(add, right)), [axis])


def _has_one_query(node: ir.Node) -> bool:
    if node.op_type != "MatMul" or node.outputs[0].dtype not in SUMMED:
        return False
    shapes = [each.shape for each in (*node.inputs, *node.outputs) if each and each.shape]
    if [len(shape) for shape in shapes if shape.is_static()] != [4, 4, 4]:
        return False
    return tuple(shapes[0][:3]) == (*shapes[1][:2], 1) and 0 not in shapes[1].numpy()


def _product_ahead(scores: ir.Value | None, steps: int = _MOST_STEPS) -> ir.Node | None:
    if not (steps and scores and (node := scores.producer())):
        return None
    if node.op_type in _AHEAD_OF_SOFTMAX:
        return next(filter(None, (_product_ahead(each, steps - 1) for each in node.inputs)), None)
    return node if _has_one_query(node) else None
