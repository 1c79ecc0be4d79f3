"""Recognises how rotary positions turn neighbouring values: (a, b) becomes (-b, a)."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant, sizes_of
from trtsmith.passes.rewrites.activations import is_a


class Turn(NamedTuple):
    data: ir.Value
    steps: frozenset[ir.Node]  # All between that and the Reshape which joins the pairs again.
    last: ir.Node


def turn_ending_in(node: ir.Node) -> Turn | None:
    stack: Any = node.inputs[0].producer() if is_a(node, "Reshape") and node.inputs[0] else None
    if not (is_a(stack, "Concat") and len(stack.inputs) == 2 and is_along_last(stack)):
        return None
    if (shape := constant(node.inputs[1])) is not None and 0 in shape:
        return None
    steps: set[ir.Node] = {stack}
    (data, *first), (other, *second) = (_picked(each, steps) for each in stack.inputs)
    if data is None or other is not data or (first, second) != ([1, True], [0, False]):
        return None
    width = sizes_of(data)[-1]
    halves = all(sizes_of(each)[-2:] == [width / 2, 1] for each in stack.inputs)
    inner = [value for step in steps for value in step.outputs]
    readers = {each for value in inner for each in value.consumers() if each.op_type != "Shape"}
    is_closed = readers <= {*steps, node} and not any(each.is_graph_output() for each in inner)
    return Turn(data, frozenset(steps), node) if halves and is_closed else None


def _picked(value: Any, steps: set[ir.Node]) -> tuple[ir.Value | None, int, bool]:
    """Return the tensor of which this holds every other value, from where, and if negated."""
    is_negated = False
    while (node := value.producer()) and node.op_type in ("Neg", "Squeeze", "Unsqueeze"):
        steps.add(node)
        value, is_negated = node.inputs[0], is_negated != (node.op_type == "Neg")
    if node is None or node.domain or not is_along_last(node):
        return None, 0, False
    steps.add(node)
    data, places = node.inputs[0], taken(node, value)
    width = sizes_of(data)[-1]
    if width == 2 and len(places) == 1 and is_a(pairs := data.producer(), "Reshape"):
        steps.add(pairs)
        data = pairs.inputs[0]
    elif not places or places != range(places[0], width, 2):
        return None, 0, False
    return data if isinstance((sizes_of(data) or [None])[-1], int) else None, places[0], is_negated


def is_along_last(node: Any) -> bool:
    """Tell whether it picks, splits or joins along the last axis and no other."""
    if node.op_type == "Slice":
        axes = constant((*node.inputs, None)[3])
    elif node.op_type in ("Concat", "Gather", "Split"):
        axes = np.array([node.attributes.get_int("axis", 0)])
    else:
        return False
    rank = len(sizes_of(node.inputs[0]))
    return rank > 0 and axes is not None and axes.tolist() in ([-1], [rank - 1])


def taken(node: Any, output: ir.Value) -> range:
    """Return the places of the last axis that this output holds, or none if that is not known."""
    width = sizes_of(node.inputs[0])[-1]
    given = [constant(each) for each in node.inputs[1:] if each]
    if not isinstance(width, int) or any(each is None for each in given):
        return range(0)
    numbers = [each.item() for each in given if each is not None and each.size == 1]
    match node.op_type, numbers:
        case "Slice", [start, end, _, *step]:
            return range(width)[slice(start, end, *step)]
        case "Gather", [place]:
            return range(place % width, place % width + 1)
        case "Split", _:
            ends = [(sizes_of(each) or [None])[-1] for each in node.outputs]
            *ahead, own = ends[: node.outputs.index(output) + 1]
            if all(isinstance(each, int) for each in ends):
                return range(sum(ahead), sum(ahead) + own)
    return range(0)
