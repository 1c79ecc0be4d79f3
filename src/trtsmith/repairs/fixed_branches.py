"""An If whose condition is the same over the whole range becomes the branch that it takes.

PyTorch exports `squeeze` as an If on an axis's size, with branches of different rank. The condition
must compare a size with a constant, and that size must follow from the inputs' shapes alone. Then
the range's two ends settle it.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtsmith.core.shapes import Profile, Shapes, corner, exact_profile
from trtsmith.core.tensors import some_names
from trtsmith.graph.describe import constant
from trtsmith.graph.edit import Editor
from trtsmith.graph.tidy import tidy

_PICKERS = {"Cast", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"}
_COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}


def repair(model: ir.Model, profiles: Sequence[Profile]) -> str | None:
    tests = {
        node: test
        for node in model.graph.all_nodes()
        if node.op_type == "If" and (test := _size_test(node.inputs[0], model.graph))
    }
    if not tests or not profiles:
        return None
    names = list(dict.fromkeys(name for test in tests.values() for name in test[:2]))
    ends = [_folded(model, names, corner(p, end)) for p in profiles for end in ("min", "max")]
    editor, settled = Editor(model), []
    for node, (condition, size, bound) in tests.items():
        if all(condition in end and size in end for end in ends):
            outcomes, sizes = ({end[name] for end in ends} for name in (condition, size))
            if len(outcomes) == 1 and not min(sizes) < bound < max(sizes):
                node.replace_input_with(0, editor.constant(node, np.array(outcomes.pop(), bool)))
                settled.append(node.name)
    if not settled:
        return None
    return f"Over the whole range, {some_names(settled)} takes one branch, so the other is gone."


def _folded(source: ir.Model, names: Sequence[str], shapes: Shapes) -> dict[str, float]:
    """Those of the named single values that are constants at these input shapes."""
    model = source.clone()
    values = {value.name: value for node in model.graph for value in node.outputs}
    model.graph.outputs.clear()
    model.graph.outputs.extend(values[name] for name in names)
    found = {}
    for name, value in zip(names, tidy(model, [exact_profile(shapes)]).graph.outputs, strict=True):
        node = value.producer()
        array = constant(node.inputs[0] if node and node.op_type == "Identity" else value)
        if array is not None and array.size == 1:
            found[name] = array.item()
    return found


def _size_test(condition: ir.Value | None, graph: ir.Graph) -> tuple[str, str, float] | None:
    """The names of the condition and of the size that it reads, and the constant."""
    if condition is None or condition.graph is not graph:
        return None
    node = _behind(condition, {"Not", *_PICKERS})
    for size, other in (
        (node.inputs, node.inputs[::-1]) if node and node.op_type in _COMPARISONS else ()
    ):
        origin, bound = _behind(size, _PICKERS), constant(other)
        if size and origin and origin.op_type in ("Shape", "Size") and bound is not None:
            return (str(condition.name), str(size.name), bound.item()) if bound.size == 1 else None
    return None


def _behind(value: ir.Value | None, passing: set[str]) -> ir.Node | None:
    """The node that makes the value, but for those that only pass it on."""
    node = value.producer() if value else None
    while node and node.op_type in passing and node.inputs[0]:
        node = node.inputs[0].producer()
    return node
