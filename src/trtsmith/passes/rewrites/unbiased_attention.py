"""Attention's projections lose their biases to the LayerNorm ahead of them.

TensorRT-RTX's attention kernel reads projections in place only if they have no bias. Else it takes
three more kernels to add and copy. A normalised row sums to 0, so once it is lifted by a constant,
its sum is a known number. Weights can turn that sum into any bias.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite

_LIFT = 0.125  # More would blur a row's small values, and less would amplify their rounding.
_REARRANGING = ("Gather", "Mul", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_MOST_STEPS = 10  # From a projection to attention.


class _Projection(NamedTuple):
    product: ir.Node
    last: ir.Node  # That which adds the bias, or else the product.
    weight: np.ndarray
    bias: np.ndarray


@rewrite(order=180, by_layer=False)
def unbiased_attention(norm: ir.Node, add: Form) -> bool:
    if norm.op_type != "LayerNormalization" or any(each.uses() for each in norm.outputs[1:]):
        return False
    data, gain, shift = norm.inputs[0], *map(constant, (*norm.inputs, None)[1:3])
    rows = norm.outputs[0]
    if gain is None or gain.ndim != 1 or not rows.shape or rows.shape[-1] != len(gain):
        return False
    if norm.attributes.get_int("axis", -1) not in (-1, len(rows.shape) - 1):
        return False
    if rows.shape[-2:-1] == (1,):  # For one query there is no such kernel.
        return False
    if shift is None and len(norm.inputs) > 2 and norm.inputs[2] is not None:
        return False
    shift = np.zeros_like(gain) if shift is None else np.broadcast_to(shift.ravel(), gain.shape)
    movers = _movers(rows)
    moved = [value for mover in movers for value in mover.outputs]
    if not all(_is_only_projected(value, movers) for value in moved):
        movers, moved = [], []
    found = [p for value in (rows, *moved) for n in value.consumers() if (p := _projection(n))]
    if not any(each.bias.any() or shift.any() or each.last is not each.product for each in found):
        return False

    wide_gain, wide_shift = gain.astype(np.float64), shift.astype(np.float64)
    lifted = add(
        norm.op_type, data, np.ones_like(gain), np.full_like(gain, _LIFT), **norm.attributes
    )
    lifted.type, lifted.shape = rows.type, rows.shape
    for reader, index in rows.uses():
        if reader in movers or any(reader is each.product for each in found):
            reader.replace_input_with(index, lifted)
    for each in found:
        weight = wide_gain[:, None] * each.weight
        weight += (wide_shift @ each.weight + each.bias) / (_LIFT * len(gain)) - weight.mean(0)
        product = add.editor.before(
            each.product, "MatMul", each.product.inputs[0], weight.astype(gain.dtype)
        )
        add.editor.replace(each.last, product)
    rest = (wide_shift - _LIFT * wide_gain).astype(gain.dtype)
    add.editor.replace(norm, add("Add", add("Mul", lifted, gain), rest))
    return True


def _movers(rows: ir.Value) -> list[ir.Node]:
    """List the nodes that only move whole rows about, as in cutting a picture into windows."""
    movers, reached = list[ir.Node](), [rows]
    for value in reached:
        for node in value.consumers():
            taken = node.inputs if node.op_type == "Concat" else node.inputs[:1]
            if node not in movers and all(v in reached for v in taken) and _keeps_rows(node):
                movers.append(node)
                reached.append(node.outputs[0])
    return movers


def _keeps_rows(node: ir.Node) -> bool:
    before, after = node.inputs[0] and node.inputs[0].shape, node.outputs[0].shape
    if node.domain or not before or not after or before[-1] != after[-1]:
        return False
    last = -1, len(before) - 1
    match node.op_type:
        case "Identity" | "Reshape" | "Squeeze" | "Unsqueeze":
            return True
        case "Transpose":
            return node.attributes.get_ints("perm", [0])[-1] in last
        case "Concat" | "Gather":
            return node.attributes.get_int("axis", 0) not in last
        case "Slice":
            axes = constant(node.inputs[3]) if len(node.inputs) > 3 else None
            return axes is not None and not np.isin(axes, last).any()
        case "Pad":
            return (widths := constant(node.inputs[1])) is not None and not widths.any()
    return False


def _is_only_projected(value: ir.Value, movers: Collection[ir.Node]) -> bool:
    return not value.is_graph_output() and all(
        node in movers or node.op_type == "Shape" or _projection(node) for node in value.consumers()
    )


def _projection(node: ir.Node) -> _Projection | None:
    """Read a product with constant weights, if attention reads its result."""
    if node.op_type not in ("MatMul", "Gemm") or node.domain:
        return None
    if (weight := constant(node.inputs[1])) is None or weight.ndim != 2:
        return None
    if node.outputs[0].is_graph_output() or _is_shared(node.inputs[1]):
        return None
    last, bias, settings = node, None, node.attributes
    if node.op_type == "Gemm":
        scales = {settings.get_float(name, 1) for name in ("alpha", "beta")}
        if settings.get_int("transA", 0) or scales != {1}:
            return None
        weight, bias = (
            weight.T if settings.get_int("transB", 0) else weight,
            (*node.inputs, None)[2],
        )
    elif [each.op_type for each in node.outputs[0].consumers()] == ["Add"]:
        (last,) = node.outputs[0].consumers()
        bias = next((each for each in last.inputs if each is not node.outputs[0]), node.outputs[0])
    added = np.zeros(weight.shape[1:]) if bias is None else constant(bias)
    if added is None or added.shape != weight.shape[1:] or not any(_attention(last.outputs[0])):
        return None
    return _Projection(node, last, weight.astype(np.float64), added.astype(np.float64))


def _is_shared(weight: ir.Value | None) -> bool:
    """Each reader would get a copy of its own."""
    return weight is not None and len(weight.consumers()) > 1


def _attention(value: ir.Value, steps: int = _MOST_STEPS) -> Iterator[ir.Node]:
    """Yield the products of two computed tensors that read this one, once it is rearranged."""
    for node in value.consumers():
        if node.op_type == "MatMul" and all(constant(each) is None for each in node.inputs):
            yield node
        elif node.op_type in _REARRANGING and steps:
            for each in node.outputs:
                yield from _attention(each, steps - 1)
