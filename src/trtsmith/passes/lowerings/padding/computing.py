"""Padding through the operators that compute. Where they combine entries, it is made neutral."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtsmith.passes.lowerings.operands import operands
from trtsmith.passes.lowerings.padding.lengths import Term, Unpaddable, varies
from trtsmith.passes.lowerings.padding.walk import Lengths, Walk, fixed, rank

ELEMENTWISE = frozenset({
    "Abs", "Acos", "Acosh", "Add", "And", "Asin", "Asinh", "Atan", "Atanh", "BitShift",
    "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "Cast", "Ceil", "Celu", "Clip", "Cos",
    "Cosh", "Div", "Elu",
    "Equal", "Erf", "Exp", "Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid",
    "HardSwish", "Identity", "IsInf", "IsNaN", "LeakyRelu", "Less", "LessOrEqual", "Log", "Max",
    "Mean", "Min", "Mish", "Mod", "Mul", "Neg", "Not", "Or", "PRelu", "Pow", "Reciprocal", "Relu",
    "Round", "Selu", "Sigmoid", "Sign", "Sin", "Sinh", "Softplus", "Softsign", "Sqrt", "Sub", "Sum",
    "Tan", "Tanh", "ThresholdedRelu", "Where", "Xor",
})  # fmt: skip
_BY_SAMPLE = (
    "AveragePool", "BatchNormalization", "DepthToSpace", "Gemm", "GlobalAveragePool",
    "GlobalMaxPool", "InstanceNormalization", "MaxPool", "SpaceToDepth",
)  # fmt: skip
_NEUTRAL = {
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare"), 0),
    **dict.fromkeys(("ArgMax", "ReduceLogSumExp", "ReduceMax"), -np.inf),
    **dict.fromkeys(("ArgMin", "ReduceMin"), np.inf),
    "ReduceProd": 1,
}


def _typed(number: float, value: ir.Value) -> Any:
    """Return the number, or for an infinite one the nearest that the value's type holds."""
    if value.dtype is None or value.dtype.is_floating_point() or np.isfinite(number):
        return number
    if value.dtype == ir.DataType.BOOL:
        return number > 0
    return value.dtype.max if number > 0 else value.dtype.min


def _elementwise(node: ir.Node, walk: Walk) -> Lengths:
    given = [value for value in node.inputs if value is not None]
    total = max(map(rank, given))
    found = walk.align(node, range(len(node.inputs)), range(-total, 0))
    if node.op_type in ("Div", "Mod") and given[1].dtype and given[1].dtype.is_integer():
        node.replace_input_with(1, walk.cleared(operands(node, 2)[1], 1))
    return {total + back: term for back, term in found.items()}


def _like_the_first(node: ir.Node, walk: Walk) -> Lengths:
    return walk.lengths(node.inputs[0])


def _by_sample(node: ir.Node, walk: Walk) -> Lengths:
    x, *others = operands(node, len(node.inputs))
    mixes = node.attributes.get_int("transA", 0) or node.attributes.get_int("training_mode", 0)
    offsets = node.op_type == "Gemm" and any(
        c and rank(c) > 1 and walk.length(c, 0) != 1 for c in others[1:]
    )
    if mixes or offsets or walk.lengths(x).keys() - {0} or any(map(walk.lengths, others)):
        raise Unpaddable("it works across an axis whose length depends on the data")
    return walk.lengths(x)


def _along(node: ir.Node, walk: Walk) -> Lengths:
    x, second = operands(node, 2)
    if node.op_type == "CumSum":
        node.replace_input_with(0, walk.masked(x, [fixed(second)[0] % rank(x)]))
        return walk.lengths(x)
    axis = node.attributes.get_int("axis", -1) % rank(x)
    if node.op_type != "LayerNormalization":
        node.replace_input_with(0, walk.masked(x, [axis], -np.inf))
    elif max(walk.lengths(x), default=axis) >= axis:
        raise Unpaddable("it works across an axis whose length depends on the data")
    return walk.lengths(x)


def _reduce(node: ir.Node, walk: Walk) -> Lengths | ir.Value:
    add, (x, given), attributes = walk.add, operands(node, 2), node.attributes
    listed = [attributes.get_int("axis", 0)] if "Arg" in node.op_type else given and fixed(given)
    everything = () if attributes.get_int("noop_with_empty_axes", 0) else range(rank(x))
    axes, own = {axis % rank(x) for axis in listed or everything}, walk.lengths(x)
    if attributes.get_int("select_last_index", 0) and axes & own.keys():
        raise Unpaddable("the last of equal values might be padding")
    kept = [a for a in range(rank(x)) if attributes.get_int("keepdims", 1) or a not in axes]
    lengths = {kept.index(axis): term for axis, term in own.items() if axis not in axes}
    neutral = walk.masked(x, axes, _typed(_NEUTRAL[node.op_type], x))
    if node.op_type != "ReduceMean" or not axes & own.keys():
        node.replace_input_with(0, neutral)
        return lengths
    count = add("Squeeze", add.count(walk.product(walk.length(x, axis) for axis in axes)), [0])
    exact, count = add.form.wide, add("Max", count, 1)
    total = exact("ReduceSum", neutral, given, **attributes)
    return walk.pad(exact("Div", total, exact("Cast", count, to=int(x.dtype))), lengths)


def _top_k(node: ir.Node, walk: Walk) -> Lengths | Sequence[ir.Value]:
    add, (x, k) = walk.add, operands(node, 2)
    axis, wanted = node.attributes.get_int("axis", -1) % rank(x), walk.terms(k)[0]
    size, lengths = walk.length(x, axis), walk.lengths(x)
    if varies(wanted):
        wanted = add.apply("Min", wanted, add.room(size))
    if not varies(size):
        node.replace_input_with(1, add.bound(wanted))
        return lengths | {axis: wanted}
    largest, ranked = node.attributes.get_int("largest", 1), x
    if x.dtype == ir.DataType.FLOAT:  # A true infinity must still come ahead of the padding.
        limits = np.finfo(np.float32)
        ranked = add("Max", x, limits.min) if largest else add("Min", x, limits.max)
    worst = np.array(_typed(-np.inf if largest else np.inf, x), x.dtype.numpy())
    ranked = add("Where", add.filled(size, rank(x) - axis - 1), ranked, worst)
    _, indices = add.form.several(2, "TopK", ranked, add.bound(wanted), **node.attributes)
    results = add("GatherElements", x, indices, axis=axis), indices
    return [walk.pad(each, lengths | {axis: wanted}) for each in results]


def _matmul(node: ir.Node, walk: Walk) -> Lengths:
    a, b = operands(node, 2)
    if min(rank(a), rank(b)) < 2:
        raise Unpaddable("it multiplies by a vector")
    total = max(rank(a), rank(b))
    found = walk.align(node, (0, 1), range(-total, -2))
    a, b = operands(node, 2)
    inner = walk.shared(sizes := [walk.length(a, -1), walk.length(b, -2)])
    for index, (value, axis) in enumerate(((a, rank(a) - 1), (b, rank(b) - 2))):
        value = walk.fitted(value, axis, 1 if 1 in sizes else inner)
        node.replace_input_with(index, walk.masked(value, [axis]))
    found |= {-2: walk.length(a, -2), -1: walk.length(b, -1)}
    return {total + back: term for back, term in found.items()}


def _convolve(node: ir.Node, walk: Walk) -> Lengths:
    """Zeros behind the true end are just what the node's own margin would be."""
    add, (x, weight, bias), attributes = walk.add, operands(node, 3), node.attributes
    lengths, count = walk.lengths(x), rank(x) - 2
    spatial = [axis for axis in lengths if axis > 1]
    automatic = attributes.get_string("auto_pad", "NOTSET").startswith("SAME")
    if 1 in lengths or walk.lengths(weight) or walk.lengths(bias):
        raise Unpaddable("the number of its channels depends on the data")
    if spatial and (automatic or "output_shape" in attributes):
        raise Unpaddable("its margins follow from a length that depends on the data")
    for axis in spatial:
        taps, index = walk.length(weight, axis), axis - 2
        if not isinstance(taps, int):
            raise Unpaddable("the size of its kernel is not known")
        reach = (taps - 1) * attributes.get_ints("dilations", [1] * count)[index] + 1
        stride = attributes.get_ints("strides", [1] * count)[index]
        margins = sum(attributes.get_ints("pads", [0] * 2 * count)[index::count])
        length: Term
        if node.op_type == "Conv":
            length = add.apply(
                "Div", add.apply("Add", lengths[axis], margins - reach + stride), stride
            )
        else:
            extra = attributes.get_ints("output_padding", [0] * count)[index] + reach - margins
            length = add.apply("Add", add.apply("Mul", lengths[axis], stride), extra - stride)
        lengths[axis] = add.apply("Max", 0, length)
    node.replace_input_with(0, walk.masked(x, spatial))
    return lengths


def _roi_align(node: ir.Node, walk: Walk) -> Lengths:
    x, boxes, pictures = operands(node, 3)
    if walk.lengths(x) or 1 in walk.lengths(boxes):
        raise Unpaddable("the size of its pictures depends on the data")
    count = walk.shared([walk.length(boxes, 0), walk.length(pictures, 0)])
    for index, value in ((1, boxes), (2, pictures)):
        node.replace_input_with(index, walk.cleared(walk.fitted(value, 0, count)))
    return {0: count}


RULES = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(_BY_SAMPLE, _by_sample),
    **dict.fromkeys(_NEUTRAL, _reduce),
    **dict.fromkeys(("CumSum", "LayerNormalization", "LogSoftmax", "Softmax"), _along),
    **dict.fromkeys(("CastLike", "RandomNormalLike", "RandomUniformLike"), _like_the_first),
    **dict.fromkeys(("Conv", "ConvTranspose"), _convolve),
    "MatMul": _matmul,
    "RoiAlign": _roi_align,
    "TopK": _top_k,
}
