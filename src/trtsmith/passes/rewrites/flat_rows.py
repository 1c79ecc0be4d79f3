"""Beside convolutions, a residual stream and its norms get the shape [N, 1, tokens, channels].

TensorRT-RTX stores the tensors around a convolution with axis 1 last, and passes that order on
across a Transpose. Tokens whose channels are last already end up scattered in memory, and their
norms take up to ten times as long. With one element along axis 1, both orders are the same.
"""

from collections.abc import Iterator

import onnx_ir as ir

from trtsmith.graph.describe import constant, sizes_of
from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import is_a

_NORM = "LayerNormalization"


@rewrite(order=188, by_layer=False)
def flat_rows(node: ir.Node, add: Form) -> bool:
    if not (
        _is_sum(node) and _can_be_flat(node) and any(is_a(n, "Conv") for n in node.graph or ())
    ):
        return False
    if not _has_channels_last(stream := _stream(node)):
        return False
    flat: dict[ir.Value, ir.Value] = {}
    for step in [each for each in node.graph or () if each in stream]:
        at, shape = add.at(step), sizes_of(step.outputs[0])
        for value in filter(None, step.inputs):
            if value not in flat and len(sizes_of(value)) == len(shape):
                flat[value] = _flattened(at, value)
        operands = (each and flat.get(each, each) for each in step.inputs)
        settings = dict(step.attributes) | ({"axis": -1} if step.op_type == _NORM else {})
        result = at(step.op_type, *operands, **settings)
        if len(shape) == 3:
            restored = at("Squeeze", result, [1])
        else:
            restored = at("Reshape", result, [0, *shape[1:3], 0])
        add.editor.replace(step, restored)
        step.resize_inputs(0)  # So that no later search finds it.
        flat[restored] = result
    return True


def _flattened(add: Form, value: ir.Value) -> ir.Value:
    if len(shape := sizes_of(value)) == 3:
        return add("Unsqueeze", value, [1])
    return add("Reshape", value, [0, 1, shape[1] * shape[2], 0])


def _stream(start: ir.Node) -> set[ir.Node]:
    """Collect the sums, scalings and norms that share tensors with this one, directly or not."""
    found, rank = {start}, len(sizes_of(start.outputs[0]))
    for node in (pending := [start]):
        for other in _neighbours(node):
            if (
                other not in found
                and len(sizes_of(other.outputs[0])) == rank
                and _can_be_flat(other)
            ):
                found.add(other)
                pending.append(other)
    return found


def _neighbours(node: ir.Node) -> Iterator[ir.Node]:
    for value in (*node.inputs, node.outputs[0]):
        if value is not None and value.const_value is None:
            sharing = filter(None, (value.producer(), *value.consumers()))
            yield from (each for each in sharing if each.graph is node.graph)


def _has_channels_last(stream: set[ir.Node]) -> bool:
    """A norm shows that, and so does a layer with weights whose result becomes a feature map."""
    around = {each for node in stream for each in _neighbours(node)}
    has_layer = any(is_a(n, "MatMul") and constant(n.inputs[1]) is not None for n in around)
    kinds = {node.op_type for node in around}
    return _NORM in kinds or (has_layer and "Transpose" in kinds and "Softmax" not in kinds)


def _is_sum(node: ir.Node) -> bool:
    return node.op_type == "Add" and all(constant(each) is None for each in node.inputs)


def _can_be_flat(node: ir.Node) -> bool:
    if node.domain or node.op_type not in ("Add", "Mul", _NORM):
        return False
    shape, operands = sizes_of(node.outputs[0]), list(filter(None, node.inputs))
    if any(each.shape is None for each in operands) or len(node.outputs) > 1:
        return False
    if node.op_type == _NORM and node.attributes.get_int("axis", -1) not in (-1, len(shape) - 1):
        return False
    if len(shape) == 3:
        return shape[1] != 1
    if len(shape) != 4 or not all(isinstance(size, int) for size in shape[1:3]) or shape[1] == 1:
        return False
    return all(
        len(own) < 2 or (len(own), own[1:3]) == (4, shape[1:3]) for own in map(sizes_of, operands)
    )
