"""Follows the axis of attention's heads through a graph, for the rules that rearrange it."""

from typing import Any

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant, sizes_of

_SUMS = ("ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare")


class UnfitError(Exception):
    """Some node would notice the change."""


class Heads:
    """The tensors that share a head's axis, up to the weights that give and take all heads."""

    def __init__(self, size: int) -> None:
        self.size, self.sizes = size, {size}  # A tensor may have any of `sizes` along that axis.
        self.axes: dict[ir.Value, int] = {}  # Counted from the end.
        self.weights: dict[tuple[ir.Node, int], int] = {}  # Stored inputs, and that axis of each.
        # How many heads lie along a last axis: that of a Reshape's result, and of other tensors.
        self.reshaped: dict[ir.Node, int] = {}
        self.joined: dict[ir.Value, int] = {}
        self.broadcasts: list[ir.Node] = []  # Each Expand that repeats a factor along a head.
        self._pending: list[ir.Value] = []

    def follow(self, *values: ir.Value | None) -> None:
        """Start from tensors whose last axis is a head. Raise `UnfitError` at an obstacle."""
        for each in values:
            self._track(each, -1)
        seen: set[ir.Node | None] = set()
        for value in self._pending:
            for node in (value.producer(), *value.consumers()):
                require(node is not None and not node.domain and bool(node.inputs))
                if node not in seen:
                    seen.add(node)
                    self._cross(node)

    def _track(self, value: ir.Value | None, axis: int) -> None:
        require(value is not None and not value.is_graph_output() and len(sizes_of(value)) >= -axis)
        assert value is not None
        if value not in self.axes:
            self._pending.append(value)
        size = sizes_of(value)[axis]
        require(self.axes.setdefault(value, axis) == axis)
        require(size in self.sizes or not isinstance(size, int))

    def _cross(self, node: Any) -> None:
        """Track the node's other tensors, if zeros stay zeros in it and change nothing else."""
        data, result = node.inputs[0], node.outputs[0]
        axis = next(self.axes[each] for each in (*node.inputs, *node.outputs) if each in self.axes)
        match node.op_type:
            case "MatMul":
                self._cross_product(node)
            case "Reshape":
                require(axis == -1)
                self._cross_reshape(node)
            case "Transpose":
                rank = len(sizes_of(data))
                order = [*node.attributes.get_ints("perm", range(rank)[::-1])]
                source = self.axes[data] if data in self.axes else order[axis] - rank
                self._track(data, source)
                self._track(result, order.index(source + rank) - rank)
            case "Shape":
                read = slice(*(node.attributes.get_int(each) for each in ("start", "end")))
                require(axis not in range(-len(sizes_of(data)), 0)[read])
            case kind if kind in _SUMS:
                require(result not in self.axes and axis == -1 and sizes_of(result)[-1:] == [1])
            case "Mul" | "Div":
                if node.op_type == "Mul" and sizes_of(data)[axis:][:1] in ([], [1]):
                    data = node.inputs[1]
                self._keep_narrow(node.inputs[data is node.inputs[0]], axis)
                self._track(data, axis)
                self._track(result, axis)
            case _:
                require(axis == -1 or node.op_type in ("Cast", "Identity"))
                require(_spares_the_last_axis(node))
                for value in (data, *node.outputs):
                    self._track(value, axis)

    def _cross_product(self, node: Any) -> None:
        (left, right), result = node.inputs, node.outputs[0]
        if left in self.axes or self.axes.get(right) == -2:
            require(result not in self.axes)
            self._track(left, -1)
            self._track(right, -2)
        else:
            self._track(right, -1)
            self._track(result, -1)

    def _keep_narrow(self, factor: Any, axis: int) -> None:
        """Require a factor to be the same along the axis. Its broadcast is left to the product."""
        maker = factor.producer()
        if maker is not None and maker.op_type == "Expand" and axis == -1:
            require(len(factor.uses()) == 1 and not factor.is_graph_output())
            self.broadcasts.append(maker)
            factor = maker.inputs[0]
        require(factor.shape is not None and (len(factor.shape) < -axis or factor.shape[axis] == 1))

    def _cross_reshape(self, node: Any) -> None:
        """Follow a head through, or on to the weights that give or take all heads."""
        data, result = node.inputs[0], node.outputs[0]
        before, after = self._width(data), self._width(result)
        self.reshaped[node] = after // self.size
        for value, width in ((data, before), (result, after)):
            if width == self.size:
                self._track(value, -1)
        if before != self.size:
            self._reach_projection(data, node)
        if after != self.size:
            self._join(result)
            for reader, index in result.uses():
                require(index == 0)
                self.weights[reader, 1] = _weight_axes(reader)[0]

    def _reach_projection(self, value: Any, reader: ir.Node) -> None:
        self._join(value)
        require(value.consumers() == (reader,) and (node := value.producer()) is not None)
        if node.op_type == "Add":
            bias = int(constant(node.inputs[0]) is None)
            self._reach_bias(node, bias, value)
            self._reach_projection(node.inputs[1 - bias], node)
            return
        self.weights[node, 1] = _weight_axes(node)[1]
        if len(node.inputs) > 2 and node.inputs[2] is not None:
            self._reach_bias(node, 2, value)

    def _reach_bias(self, node: ir.Node, index: int, value: ir.Value) -> None:
        bias = constant(node.inputs[index])
        require(bias is not None and bias.shape == (self._width(value),))
        self.weights[node, index] = 0

    def _join(self, value: ir.Value) -> None:
        require(not value.is_graph_output())
        self.joined[value] = self._width(value) // self.size

    def _width(self, value: ir.Value) -> int:
        width = self.size if self.axes.get(value) == -1 else (sizes_of(value) or [None])[-1]
        require(isinstance(width, int) and not width % self.size)
        return width


def _spares_the_last_axis(node: ir.Node) -> bool:
    """Tell whether the node only picks or arranges along other axes."""
    rank = len(sizes_of(node.outputs[0] if node.op_type == "Unsqueeze" else node.inputs[0]))
    match node.op_type:
        case "Cast" | "Identity":
            return True
        case "Gather" | "Split":
            axes: Any = node.attributes.get_int("axis", 0)
        case "Slice" | "Squeeze" | "Unsqueeze":
            axes = constant((*node.inputs, None, None, None)[3 if node.op_type == "Slice" else 1])
        case _:
            return False
    return axes is not None and not np.isin(axes, (-1, rank - 1)).any()


def _weight_axes(node: ir.Node) -> tuple[int, int]:
    """Return the axes of a product's stored weights that face its input and its output."""
    require(node.op_type in ("MatMul", "Gemm") and not node.attributes.get_int("transA", 0))
    require((weight := constant(node.inputs[1])) is not None and weight.ndim == 2)
    return (1, 0) if node.attributes.get_int("transB", 0) else (0, 1)


def require(fits: bool) -> None:
    if not fits:
        raise UnfitError
