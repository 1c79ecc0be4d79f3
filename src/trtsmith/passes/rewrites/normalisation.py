"""What the rules for norms and means share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form
from trtsmith.passes.rewrites.convolution import fixed_sizes

SMALL_MAP = 196  # Pixels, at most.
# PyTorch exports a GroupNorm as an InstanceNorm in reshapes.
_SPELLING = ("Add", "Mul", "Reshape", "InstanceNormalization", "Reshape")  # From the last node.


@dataclass(frozen=True)
class GroupNorm:
    data: ir.Value
    sizes: tuple[int, ...]  # Channels, height and width.
    groups: int
    epsilon: float
    scale: np.ndarray  # Of shape (channels, 1, 1), as is `shift`.
    shift: np.ndarray


def group_norm_ending_at(node: ir.Node) -> GroupNorm | None:
    chain, value = [], node.outputs[0]
    for op in _SPELLING:
        producer = value.producer()
        if producer is None or producer.op_type != op or producer.inputs[0] is None:
            return None
        chain.append(producer)
        value = producer.inputs[0]
    add, mul, restore, norm, split = chain
    sizes, grouped = fixed_sizes(value), constant(split.inputs[1])
    scale, shift = constant(mul.inputs[1]), constant(add.inputs[1])
    if sizes is None or len(sizes) != 3 or grouped is None or scale is None or shift is None:
        return None
    if not _restores(restore, value) or any(len(n.outputs[0].uses()) > 1 for n in chain[1:]):
        return None
    if not {scale.shape, shift.shape} <= {(sizes[0], 1, 1), (1, sizes[0], 1, 1)}:
        return None
    if len(grouped) != 3 or grouped[0] != 0 or grouped[1] < 1 or sizes[0] % grouped[1]:
        return None
    gain, offset = (constant(each) for each in norm.inputs[1:])
    if gain is None or offset is None or (gain != 1).any() or offset.any():
        return None
    epsilon = norm.attributes.get_float("epsilon", 1e-5)
    scale, shift = scale.reshape(-1, 1, 1), shift.reshape(-1, 1, 1)
    return GroupNorm(value, sizes, int(grouped[1]), epsilon, scale, shift)


def _restores(reshape: ir.Node, original: ir.Value) -> bool:
    """Tell whether it gives back the original's shape, as a constant or by reading it."""
    target = reshape.inputs[1]
    if target is not None and (reader := target.producer()) is not None:
        whole = not reader.attributes.get_int("start", 0) and "end" not in reader.attributes
        return reader.op_type == "Shape" and reader.inputs[0] is original and whole
    return fixed_sizes(reshape.outputs[0]) == fixed_sizes(original)


@dataclass(frozen=True)
class AveragedMap:
    data: ir.Value
    channels: int
    pixels: int
    kept: tuple[int, ...]  # The result's sizes after the batch.


def averaged_map(node: ir.Node) -> AveragedMap | None:
    """Read a mean over a fixed height and width."""
    if node.op_type not in ("GlobalAveragePool", "ReduceMean") or not (data := node.inputs[0]):
        return None
    sizes, kept = fixed_sizes(data), fixed_sizes(node.outputs[0])
    if sizes is None or kept is None or len(sizes) != 3:
        return None
    if node.op_type == "ReduceMean":
        axes = axes_of(node)
        if axes is None or {axis % 4 for axis in axes} != {2, 3}:
            return None
    return AveragedMap(data, sizes[0], sizes[1] * sizes[2], kept)


def axes_of(mean: ir.Node) -> np.ndarray | Sequence[int] | None:
    return constant(mean.inputs[1]) if len(mean.inputs) > 1 else mean.attributes.get_ints("axes")


def mean_along(node: ir.Node, add: Form, value: ir.Value, axis: int, keepdims: int) -> ir.Value:
    if node.graph is not None and node.graph.opset_imports[""] < 18:
        return add("ReduceMean", value, axes=[axis], keepdims=keepdims)
    return add("ReduceMean", value, [axis], keepdims=keepdims)


def moments(node: ir.Node, add: Form, value: ir.Value, axis: int) -> tuple[ir.Value, ir.Value]:
    """Return its means and its variances along an axis, which stays."""
    means = mean_along(node, add, value, axis, keepdims=1)
    centred = add("Sub", value, means)
    return means, mean_along(node, add, add("Mul", centred, centred), axis, keepdims=1)


def pooled(
    node: ir.Node, add: Form, means: ir.Value, variances: ir.Value, epsilon: float
) -> tuple[ir.Value, ir.Value]:
    """Return the mean and the deviation of the equal parts along axis 2.

    The variance is that within the parts plus that between them, so nothing in it cancels.
    """
    centre = mean_along(node, add, means, 2, keepdims=1)
    apart = add("Sub", means, centre)
    variance = mean_along(node, add, add("Add", variances, add("Mul", apart, apart)), 2, keepdims=1)
    return centre, add("Sqrt", add("Add", variance, np.float32(epsilon)))
