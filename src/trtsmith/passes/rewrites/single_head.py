"""Attention with one head, as in SegFormer's first stage, gets two with half the queries each.

TensorRT-RTX fuses no attention that has one head.
"""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.graph.rounding import NARROW
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import is_a, number, repeated
from trtsmith.passes.rewrites.convolution import fixed_sizes

_WIDEST = 128
_FEWEST_QUERIES = 256


@rewrite(order=185, by_layer=False)
def single_head(node: ir.Node, add: Form) -> ir.Value | None:
    if node.op_type != "MatMul" or node.outputs[0].dtype not in NARROW:
        return None
    if not (steps := _from_scores(node.inputs[0])):
        return None
    (queries, keys), values = steps[0].inputs, node.inputs[1]
    sizes = [fixed_sizes(each) or () for each in (queries, keys, values)]
    if not (queries and keys and values) or any(len(s) != 3 or s[0] != 1 for s in sizes):
        return None
    (_, count, width), (_, _, mixed) = sizes[0], sizes[2]
    if count % 2 or count < _FEWEST_QUERIES or max(width, mixed) > _WIDEST:
        return None
    halves = add("Reshape", queries, [0, 2, count // 2, width])
    scores = add("MatMul", halves, add("Expand", keys, [1, 2, 1, 1]))
    shares = repeated(add, steps[1:], {steps[0].outputs[0]: scores})
    result = add("MatMul", shares, add("Expand", values, [1, 2, 1, 1]))
    return add("Reshape", result, [0, 1, count, mixed])


def _from_scores(shares: ir.Value | None) -> list[ir.Node]:
    """List the nodes from the product that gives the scores, if none tells the queries apart."""
    steps = list[ir.Node]()
    while shares and len(shares.uses()) == 1 and (node := shares.producer()):
        steps.insert(0, node)
        if node.op_type == "MatMul":
            return steps if any(is_a(each, "Softmax") for each in steps) else []
        is_scale = node.op_type in ("Div", "Mul") and number(node.inputs[1]) is not None
        is_softmax = is_a(node, "Softmax") and node.attributes.get_int("axis", -1) in (-1, 3)
        shares = node.inputs[0] if is_scale or is_softmax or is_a(node, "Cast") else None
    return []
