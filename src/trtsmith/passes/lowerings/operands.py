"""Reading a node's operands, and the small forms that many rules need."""

from typing import Any

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form


def operands(node: ir.Node, count: int) -> list[Any]:
    """List the first inputs, with None for those that are left out."""
    return [*node.inputs, *[None] * count][:count]


def settings(node: ir.Node, *names: str) -> dict[str, ir.Attr]:
    """Pick those of the named attributes that the node has."""
    return {name: node.attributes[name] for name in names if name in node.attributes}


def plus(add: Form, value: ir.Value, *others: Any) -> ir.Value:
    """Add those of the others that are given."""
    for other in others:
        value = value if other is None else add("Add", value, other)
    return value


def size_of(add: Form, value: ir.Value, axis: int) -> ir.Value:
    """Return the length of an axis, as a vector of one element."""
    return add("Shape", value, start=axis, **({} if axis == -1 else {"end": axis + 1}))


def count_to(add: Form, size: ir.Value) -> ir.Value:
    """Return 0, 1, ... below a size, which is a vector of one element."""
    return add("Range", 0, add("Squeeze", size, [0]), 1)


def as_float(add: Form, value: ir.Value) -> ir.Value:
    return add("Cast", value, to=int(ir.DataType.FLOAT))


def as_integer(add: Form, value: ir.Value) -> ir.Value:
    return add("Cast", value, to=int(ir.DataType.INT64))


def channels_first(add: Form, value: ir.Value, rank: int) -> ir.Value:
    return add("Transpose", value, perm=[0, rank - 1, *range(1, rank - 1)])


def channels_last(add: Form, value: ir.Value, rank: int) -> ir.Value:
    return add("Transpose", value, perm=[0, *range(2, rank), 1])


def number(node: ir.Node, name: str, default: float) -> np.float32:
    return np.float32(node.attributes.get_float(name, default))
