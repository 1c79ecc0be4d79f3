"""Attention's heads are filled up to a multiple of 8 with zeros, in the weights around them.

TensorRT-RTX's attention kernel takes no other size, so it would fill and copy queries, keys and
values in every call, and cut the result down again.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.edit import Editor
from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite

_MULTIPLE = 8
_MOST_STEPS = 16  # From the scores to the values.
_SUMS = ("ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare")


class _UnfitError(Exception):
    """Some node would notice the zeros."""


@rewrite(order=160, by_layer=False)
def aligned_heads(node: ir.Node, add: Form) -> bool:
    if node.op_type != "MatMul" or any(constant(each) is not None for each in node.inputs):
        return False
    size = _axes(node.inputs[0])[-1:]
    if not size or not isinstance(size[0], int) or size[0] < 3 or not size[0] % _MULTIPLE:
        return False
    try:
        heads = _Heads(node, size[0])
    except _UnfitError:
        return False
    heads.fill(add.editor)
    return True


class _Heads:
    """The tensors that share a head's axis with the queries of a product, up to the weights."""

    def __init__(self, scores: ir.Node, size: int) -> None:
        self.size, self.filled = size, size + -size % _MULTIPLE
        self.axes: dict[ir.Value, int] = {}  # Counted from the end.
        self.lengths: dict[ir.Node, int] = {}  # The last axis that a Reshape or Expand is to give.
        self.weights: dict[tuple[ir.Node, int], int] = {}  # Stored inputs, and their axis to fill.
        self.joined: dict[ir.Value, int] = {}  # Tensors of all heads, and their new last axis.
        self._pending: list[ir.Value] = []
        self._track(scores.inputs[0], -1)
        self._track(_values_of(scores), -1)
        seen: set[ir.Node | None] = set()
        for value in self._pending:
            for node in (value.producer(), *value.consumers()):
                _require(node is not None and not node.domain)
                if node not in seen:
                    seen.add(node)
                    self._cross(node)

    def fill(self, editor: Editor) -> None:
        for (node, index), axis in self.weights.items():
            array = np.moveaxis(np.asarray(constant(node.inputs[index])), axis, -1)
            split = array.reshape(*array.shape[:-1], -1, self.size)
            zeros = [*[(0, 0)] * array.ndim, (0, self.filled - self.size)]
            array = np.moveaxis(np.pad(split, zeros).reshape(*array.shape[:-1], -1), -1, axis)
            node.replace_input_with(index, editor.constant(node, array))
        for node, length in self.lengths.items():
            if (given := constant(shape := node.inputs[1])) is not None:
                shape = editor.constant(node, [*given[:-1], length])
            else:
                ahead = editor.before(node, "Slice", shape, [0], [-1])
                shape = editor.before(node, "Concat", ahead, [length], axis=0)
            node.replace_input_with(1, shape)
        sizes = {value: (axis, self.filled) for value, axis in self.axes.items()}
        for value, (axis, size) in (sizes | {v: (-1, n) for v, n in self.joined.items()}).items():
            axes = _axes(value)
            axes[axis] = size
            value.shape = ir.Shape(axes)

    def _track(self, value: ir.Value | None, axis: int) -> None:
        _require(value is not None and not value.is_graph_output() and len(_axes(value)) >= -axis)
        assert value is not None
        if value not in self.axes:
            self._pending.append(value)
        size = _axes(value)[axis]
        _require(self.axes.setdefault(value, axis) == axis)
        _require(size == self.size or not isinstance(size, int))

    def _cross(self, node: Any) -> None:
        """Track the node's other tensors, if zeros stay zeros in it and change nothing else."""
        data, result = node.inputs[0], node.outputs[0]
        axis = next(self.axes[each] for each in (*node.inputs, *node.outputs) if each in self.axes)
        match node.op_type:
            case "MatMul":
                self._cross_product(node)
            case "Reshape":
                _require(axis == -1)
                self._cross_reshape(node)
            case "Transpose":
                rank = len(_axes(data))
                order = [*node.attributes.get_ints("perm", range(rank)[::-1])]
                source = self.axes[data] if data in self.axes else order[axis] - rank
                self._track(data, source)
                self._track(result, order.index(source + rank) - rank)
            case "Shape":
                read = slice(*(node.attributes.get_int(each) for each in ("start", "end")))
                _require(axis not in range(-len(_axes(data)), 0)[read])
            case kind if kind in _SUMS:
                _require(result not in self.axes and axis == -1 and _axes(result)[-1:] == [1])
            case "Mul" | "Div":
                if node.op_type == "Mul" and _axes(data)[axis:][:1] in ([], [1]):
                    data = node.inputs[1]
                self._keep_narrow(node.inputs[data is node.inputs[0]], axis)
                self._track(data, axis)
                self._track(result, axis)
            case _:
                _require(axis == -1 or node.op_type in ("Cast", "Identity"))
                _require(_spares_the_last_axis(node))
                for value in (data, *node.outputs):
                    self._track(value, axis)

    def _cross_product(self, node: Any) -> None:
        (left, right), result = node.inputs, node.outputs[0]
        if left in self.axes or self.axes.get(right) == -2:
            _require(result not in self.axes)
            self._track(left, -1)
            self._track(right, -2)
        else:
            self._track(right, -1)
            self._track(result, -1)

    def _keep_narrow(self, factor: Any, axis: int) -> None:
        """Require a factor to be the same along the axis. Its broadcast is left to the product."""
        maker = factor.producer()
        if maker is not None and maker.op_type == "Expand" and axis == -1:
            _require(len(factor.uses()) == 1 and not factor.is_graph_output())
            self.lengths[maker] = self.joined[factor] = 1
            factor = maker.inputs[0]
        _require(
            factor.shape is not None and (len(factor.shape) < -axis or factor.shape[axis] == 1)
        )

    def _cross_reshape(self, node: Any) -> None:
        """Follow a head through, or on to the weights that give or take all heads."""
        data, result = node.inputs[0], node.outputs[0]
        before, after = self._width(data), self._width(result)
        self.lengths[node] = after // self.size * self.filled
        for value, width in ((data, before), (result, after)):
            if width == self.size:
                self._track(value, -1)
        if before != self.size:
            self._fill_projection(data, node)
        if after != self.size:
            self._join(result)
            for reader, index in result.uses():
                _require(index == 0)
                self.weights[reader, 1] = _weight_axes(reader)[0]

    def _fill_projection(self, value: Any, reader: ir.Node) -> None:
        self._join(value)
        _require(value.consumers() == (reader,) and (node := value.producer()) is not None)
        if node.op_type == "Add":
            bias = int(constant(node.inputs[0]) is None)
            self._fill_bias(node, bias, value)
            self._fill_projection(node.inputs[1 - bias], node)
            return
        self.weights[node, 1] = _weight_axes(node)[1]
        if len(node.inputs) > 2 and node.inputs[2] is not None:
            self._fill_bias(node, 2, value)

    def _fill_bias(self, node: ir.Node, index: int, value: ir.Value) -> None:
        bias = constant(node.inputs[index])
        _require(bias is not None and bias.shape == (self._width(value),))
        self.weights[node, index] = 0

    def _join(self, value: ir.Value) -> None:
        _require(not value.is_graph_output())
        self.joined[value] = self._width(value) // self.size * self.filled

    def _width(self, value: ir.Value) -> int:
        width = self.size if self.axes.get(value) == -1 else (_axes(value) or [None])[-1]
        _require(isinstance(width, int) and not width % self.size)
        return width


def _values_of(scores: ir.Node) -> ir.Value | None:
    """Return what the softmax of these scores mixes."""
    node, normalised = scores, False
    for _ in range(_MOST_STEPS):
        if not (readers := [each for each in node.successors() if each.op_type != "Shape"]):
            break
        node, normalised = readers[-1], normalised or node.op_type == "Softmax"
        if node.op_type == "MatMul":
            return node.inputs[1] if normalised else None
    return None


def _spares_the_last_axis(node: ir.Node) -> bool:
    """Tell whether the node only picks or arranges along other axes."""
    rank = len(_axes(node.outputs[0] if node.op_type == "Unsqueeze" else node.inputs[0]))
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
    _require(node.op_type in ("MatMul", "Gemm") and not node.attributes.get_int("transA", 0))
    _require((weight := constant(node.inputs[1])) is not None and weight.ndim == 2)
    return (1, 0) if node.attributes.get_int("transB", 0) else (0, 1)


def _axes(value: ir.Value | None) -> list[Any]:
    return list(value.shape or ()) if value else []


def _require(fits: bool) -> None:
    if not fits:
        raise _UnfitError
