"""Tells from its uses whether an input is a mask, which holds only 0 and 1."""

from collections.abc import Iterator

import onnx_ir as ir

from trtsmith.graph.describe import MOVERS, constant

_BESIDE = {"CumSum", "Mul", "ReduceSum", "Shape", "Size"}  # As in the mean of what is not masked.
_LEAST_FILL = 1e3


def is_used_as_mask(value: ir.Value) -> bool:
    """Some node must read it as a mask, and none as anything that a mask cannot be."""
    uses = list(_uses(value))
    whole = value.dtype is not None and not value.dtype.is_floating_point()
    others = [node for node in uses if not _masks(node, whole)]
    return len(others) < len(uses) and all(node.op_type in _BESIDE for node in others)


def _uses(value: ir.Value) -> Iterator[ir.Node]:
    """Yield the nodes that read it, through those that only move or convert it."""
    for node, index in value.uses():
        moves = index == 0 and node.op_type in {"Cast", *MOVERS} - {"Where"}
        if moves and node.outputs[0].dtype != ir.DataType.BOOL:
            yield from (each for output in node.outputs for each in _uses(output))
        else:
            yield node


def _masks(node: ir.Node, whole: bool) -> bool:
    known = [array for array in map(constant, node.inputs) if array is not None and array.size == 1]
    if node.op_type == "Sub" and known == [1]:
        fills = (constant(each) for use in _uses(node.outputs[0]) for each in use.inputs)
        return whole or any(a is not None and (abs(a) >= _LEAST_FILL).any() for a in fills)
    if node.op_type in ("Equal", "Greater", "Less"):
        return whole and bool(known) and 0 <= known[0].item() <= 1
    return node.op_type == "Cast" or (whole and node.domain == "com.microsoft")
