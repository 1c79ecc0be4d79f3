"""Bounds that a tensor keeps whatever the inputs are. They show a mask that masks nothing."""

import math
import operator
from collections.abc import Callable, Iterable

import onnx_ir as ir

from trtsmith.graph.describe import constant, fill_of

Bounds = tuple[float, float]

ANY: Bounds = (-math.inf, math.inf)
_LARGEST_READ = 1 << 22  # Elements. Larger constants are weights.
_PICKING = {
    "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Reshape", "Slice",
    "Squeeze", "Tile", "Transpose", "Unsqueeze",
}  # fmt: skip
_MONOTONE: dict[str, Callable[[float, float], float]] = {
    "Add": operator.add,
    "And": min,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Mul": operator.mul,
    "Or": max,
    "Sub": operator.sub,
}


class ValueBounds:
    def __init__(self, nodes: Iterable[ir.Node]) -> None:
        """Follow `nodes`, which are in the order of their graph."""
        self._known: dict[ir.Value, Bounds] = {}
        for node in nodes:
            if not node.domain and (found := self._given(node)) != ANY:
                self._known[node.outputs[0]] = found

    def __getitem__(self, value: ir.Value | None) -> Bounds:
        if value is None:
            return ANY
        if value not in self._known and value.const_value is not None:
            array = constant(value) if 0 < value.const_value.size <= _LARGEST_READ else None
            self._known[value] = ANY if array is None else _span([array.min(), array.max()])
        return self._known.get(value, (0, 1) if value.dtype == ir.DataType.BOOL else ANY)

    def _given(self, node: ir.Node) -> Bounds:
        kind, inputs = node.op_type, node.inputs
        if kind in _PICKING:
            return self[inputs[0]]
        if kind == "ConstantOfShape":
            return _span(fill_of(node).flat)
        if kind == "Range":
            return (self[inputs[0]][0], math.inf) if self[inputs[2]][0] > 0 else ANY
        if kind == "Cast":  # Every type holds 0 and 1 as they are.
            low, high = self[inputs[0]]
            return (low, high) if low == high and low in (0, 1) else ANY
        if kind == "Not":
            low, high = self[inputs[0]]
            return 1 - high, 1 - low
        if kind == "Where":
            low, high = self[inputs[0]]
            picked = [inputs[1]] if low == 1 else [inputs[2]] if high == 0 else inputs[1:]
            return _span(end for value in picked for end in self[value])
        if kind in _MONOTONE:
            return _span(_MONOTONE[kind](a, b) for a in self[inputs[0]] for b in self[inputs[1]])
        if kind == "Equal":
            (a, b), (c, d) = self[inputs[0]], self[inputs[1]]
            return a == b == c == d, a <= d and c <= b
        return ANY


def _span(values: Iterable[float]) -> Bounds:
    ends = [float(value) for value in values]
    return ANY if any(map(math.isnan, ends)) else (min(ends), max(ends))
