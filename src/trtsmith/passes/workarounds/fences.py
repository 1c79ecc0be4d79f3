"""Copies of a tensor that TensorRT does not see through, and so cannot fuse or reorder across.

It drops an Identity, and a pair of casts. Each of these keeps every value, NaN included.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import is_float
from trtsmith.graph.form import Form
from trtsmith.passes.workarounds import workaround

Fence = Callable[[ir.Value, Form], ir.Value]


def negated_twice(value: ir.Value, add: Form) -> ir.Value:
    """Make the cheapest copy, which often joins a neighbour's kernel."""
    return add("Neg", add("Neg", value))


def _scattered(value: ir.Value, add: Form) -> ir.Value:
    """Make a copy in memory of its own, by writing the first element over itself."""
    flat = add("Reshape", value, [-1])
    first = add("Slice", flat, [0], [1])
    copy = add("ScatterElements", flat, np.zeros(1, np.int64), first)
    return add("Reshape", copy, add("Shape", value))


@workaround("the fusion is broken ahead of {}", order=10)
def negate_inputs(node: ir.Node, add: Form) -> bool:
    return _on_inputs(negated_twice, node, add)


@workaround("a copy is made ahead of {}", order=50, costly=True)
def copy_inputs(node: ir.Node, add: Form) -> bool:
    return _on_inputs(_scattered, node, add)


def _on_inputs(fence: Fence, node: ir.Node, add: Form) -> bool:
    """Fence the computed floats that a node reads. Return whether it has any."""
    read = {value for value in node.inputs if value and value.const_value is None}
    copies: dict[ir.Value, ir.Value] = {}
    for index, value in enumerate(node.inputs if node.op_type not in ("Shape", "Size") else ()):
        if value is not None and value in read and is_float(value):
            if value not in copies:
                copies[value] = fence(value, add)
                copies[value].type, copies[value].shape = value.type, value.shape
            node.replace_input_with(index, copies[value])
    return bool(copies)


@workaround("a copy is made after {}", order=60, costly=True)
def copy_outputs(node: ir.Node, add: Form) -> bool:
    given = [value for value in node.outputs if value.name and is_float(value)]
    for value in given:
        assert value.dtype is not None
        same = add.editor.produce_as(value, value.dtype).producer()
        assert same is not None
        _on_inputs(_scattered, same, add.at(same))
    return bool(given)
