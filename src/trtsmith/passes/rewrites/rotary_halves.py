"""Rotary positions that turn neighbouring values turn the halves of a head instead.

The weights that give queries and keys are reordered to match, which changes no score.
TensorRT-RTX reads neighbours one value at a time, and takes three times as long for them.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant, sizes_of
from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.heads import Heads, UnfitError, require
from trtsmith.passes.rewrites.normalisation import axes_of
from trtsmith.passes.rewrites.rotary_pairs import Turn, is_along_last, taken, turn_ending_in

_ELEMENTWISE = ("Add", "Div", "Mul", "Neg", "Pow", "Sub")
_MOST_STEPS = 6  # Of a turn.


@rewrite(order=158, by_layer=False)
def rotary_halves(node: ir.Node, add: Form) -> bool:
    if not (turn := turn_ending_in(node)):
        return False
    cut = turn.data.producer()
    whole = cut.inputs[0] if cut and cut.op_type != "Concat" and is_along_last(cut) else turn.data
    size, turned = sizes_of(whole)[-1], sizes_of(turn.data)[-1]
    try:
        require(isinstance(size, int))
        (heads := _TurnedHeads(size, turned)).follow(turn.data)
        require(not heads.apart & heads.axes.keys())
    except UnfitError:
        return False
    _reorder(heads, add)
    for each in heads.turns:
        at, half = add.at(each.last), turned // 2
        first, second = (at("Slice", each.data, [n], [n + half], [-1]) for n in (0, half))
        each.last.replace_input_with(0, at("Concat", at("Neg", second), first, axis=-1))
    return True


def _reorder(heads: "_TurnedHeads", add: Form) -> None:
    own = np.r_[0 : heads.turned : 2, 1 : heads.turned : 2, heads.turned : heads.size]
    for (node, index), axis in heads.weights.items():
        length = (array := np.asarray(constant(node.inputs[index]))).shape[axis]
        order = (np.arange(0, length, heads.size)[:, None] + own).ravel()[:length]
        node.replace_input_with(index, add.editor.constant(node, array.take(order, axis)))


class _TurnedHeads(Heads):
    """Only the first `turned` values of a head may turn, and a tensor may hold just those."""

    def __init__(self, size: int, turned: int) -> None:
        super().__init__(size)
        self.turned, self.sizes = turned, {size, turned}
        self.turns: dict[Turn, None] = {}
        self.apart: set[ir.Value] = set()  # They must keep their order.

    def _cross(self, node: Any) -> None:
        tracked = [each for each in (*node.inputs, *node.outputs) if each in self.axes]
        axis = self.axes[tracked[0]]
        if (along := self._sharing_the_axis(node, axis)) is None:
            parts = {sizes_of(each)[-1] for each in tracked} - {self.size}
            require(node.op_type != "Reshape" or self.turned not in parts)
            super()._cross(node)
        for value in along or ():
            self._track(value, axis)

    def _sharing_the_axis(self, node: Any, axis: int) -> list[ir.Value] | None:
        """List the node's tensors that are reordered alike. None leaves it to the general rules."""
        data, result = node.inputs[0], node.outputs[0]
        if node.op_type == "Shape":
            return []
        if node.op_type in _ELEMENTWISE and not _turn_with(node):
            return [result, *self._operands(node, axis)]
        if axis != -1:
            return None
        if turn := _turn_with(node):
            require(sizes_of(turn.data)[-1] == self.turned)
            self.turns[turn] = None
            return [turn.data, turn.last.outputs[0]]
        if is_along_last(node):
            return self._parts(node)
        match node.op_type:
            case "LayerNormalization" if len(node.outputs) == 1:
                require(node.attributes.get_int("axis", -1) == -1)
                return [result, *self._operands(node, axis)]
            case "ReduceMean":
                axes = axes_of(node)
                require(axes is not None and list(axes) in ([-1], [len(sizes_of(data)) - 1]))
                self.apart.add(result)
                return []
            case "Concat":
                return [result, *node.inputs]
            case "Expand":
                return [result, data]
        return None

    def _operands(self, node: Any, axis: int) -> list[ir.Value]:
        """List those that are heads too. Stored sines and a norm's gains are reordered."""
        heads = []
        for index, value in enumerate(node.inputs):
            require(value is None or value.shape is not None)
            if value is None or sizes_of(value)[axis:][:1] == [1] or len(value.shape) < -axis:
                continue
            if value.const_value is None:
                heads.append(value)
            else:
                require(sizes_of(value)[axis] in self.sizes)
                self.weights[node, index] = axis
        return heads

    def _parts(self, node: Any) -> list[ir.Value]:
        """The part that turns is cut off, and joined to the rest again."""
        if node.op_type == "Concat":
            require(sizes_of(node.inputs[0])[-1] in self.sizes)
            self.apart.update(node.inputs[1:])
            return [node.inputs[0], node.outputs[0]]
        along = [node.inputs[0]]
        for value in node.outputs:
            require(bool(places := taken(node, value)))
            if min(places) >= self.turned:
                self.apart.add(value)
            else:
                require(places in (range(self.turned), range(self.size)))
                along.append(value)
        return along


def _turn_with(node: ir.Node) -> Turn | None:
    """Return the turn that this node is a step of."""
    later = node
    for _ in range(_MOST_STEPS + 1):
        if (turn := turn_ending_in(later)) and node in {*turn.steps, later}:
            return turn
        if not (readers := [each for each in later.successors() if each.op_type != "Shape"]):
            break
        later = readers[0]
    return None
