"""The sizes that operators give, as formulas. Shape inference covers those that only pass one on.

A rule takes a node, an axis of its first output, and what is known. It raises `Unknown` where it
cannot be exact.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np
import onnx_ir as ir

from trtsmith.graph import formulas as f
from trtsmith.graph.formulas import Term


class Unknown(Exception):
    """It does not follow from the inputs' sizes, or no rule here says how."""


class Known(Protocol):
    def size(self, value: ir.Value | None, axis: int) -> Term: ...

    def numbers(self, value: ir.Value | None) -> np.ndarray: ...


def rank(value: ir.Value | None) -> int:
    if value is None or value.shape is None:
        raise Unknown
    return len(value.shape)


def product(terms: Iterable[Term]) -> Term:
    """Multiply whole numbers. Their order and grouping make no difference to the formula."""
    number, others = f.factors(functools.reduce(f.multiply, [1.0, *terms]))
    ordered: list[Term] = [float(number), *sorted(others, key=lambda each: each.serial)]
    return functools.reduce(f.multiply, ordered)


def quotient(dividend: Term, divisor: Term) -> Term:
    """Divide whole numbers, and cancel their common factors."""
    (above, kept), (below, others) = f.factors(dividend), f.factors(divisor)
    left, right = Counter(kept), Counter(others)
    common = math.gcd(int(above), int(below)) or 1
    return f.divide_down(
        product([above / common, *(left - right).elements()]),
        product([below / common, *(right - left).elements()]),
    )


def in_float32(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32).astype(np.float64)


def setting(node: ir.Node, known: Known, name: str, index: int) -> list[Term] | None:
    """Return what older opsets hold in an attribute, and newer ones in an input."""
    if name in node.attributes:
        return [float(item) for item in np.ravel(node.attributes[name].value)]
    given = node.inputs[index] if index < len(node.inputs) else None
    return None if given is None else list(known.numbers(given).flat)


def fixed(terms: Iterable[Term]) -> list[int]:
    terms = list(terms)
    if any(isinstance(term, f.Formula) for term in terms):
        raise Unknown
    return [int(term) for term in terms]  # type: ignore[arg-type]


def _place(node: ir.Node, axis: int, axes: list[Term] | None) -> int | None:
    """Find an axis among those that a node lists. With no list, each is in its own place."""
    if axes is None:
        return axis
    listed = [each % rank(node.inputs[0]) for each in fixed(axes)]
    return listed.index(axis) if axis in listed else None


def _window(node: ir.Node, axis: int, known: Known) -> Term:
    size, attributes, index = known.size(node.inputs[0], axis), node.attributes, axis - 2
    count = rank(node.inputs[0]) - 2
    if index < 0:
        if axis and "Conv" in node.op_type:
            raise Unknown
        return size
    if "output_shape" in attributes:
        raise Unknown
    kernel = attributes.get_ints("kernel_shape")
    taps = kernel[index] if kernel else fixed([known.size(node.inputs[1], axis)])[0]
    reach = (taps - 1) * attributes.get_ints("dilations", [1] * count)[index] + 1
    stride = attributes.get_ints("strides", [1] * count)[index]
    before, after = attributes.get_ints("pads", [0] * 2 * count)[index::count]
    same = attributes.get_string("auto_pad", "NOTSET").startswith("SAME")
    if node.op_type == "ConvTranspose":
        extra = attributes.get_ints("output_padding", [0] * count)[index]
        if same and (extra or reach < stride):
            raise Unknown
        return f.add(
            f.multiply(size, stride), 0 if same else reach + extra - before - after - stride
        )
    if same:
        return f.divide_up(size, stride)
    room = f.add(size, before + after - reach)
    if attributes.get_int("ceil_mode", 0):  # The last window must start before the padding.
        starts = f.divide_up(f.add(size, before), stride)
        return f.smaller(f.add(f.divide_up(room, stride), 1), starts)
    return f.add(f.apply(np.trunc, f.divide(room, stride)), 1)


def _slice(node: ir.Node, axis: int, known: Known) -> Term:
    size = known.size(node.inputs[0], axis)
    starts, ends = setting(node, known, "starts", 1) or [], setting(node, known, "ends", 2) or []
    place = _place(node, axis, setting(node, known, "axes", 3))
    if place is None or place >= len(starts):
        return size
    step = fixed(setting(node, known, "steps", 4) or [1] * len(starts))[place]

    def within(index: Term, least: int) -> Term:
        if isinstance(index, float) and index >= 2**31 - 1 and step > 0:
            return size
        index = f.add(index, f.multiply(f.less(index, 0), size))
        return f.smaller(f.larger(index, least), size if step > 0 else f.subtract(size, 1))

    span = f.subtract(within(ends[place], 0 if step > 0 else -1), within(starts[place], 0))
    return f.larger(f.divide_up(span, step), 0)


def _pad(node: ir.Node, axis: int, known: Known) -> Term:
    size, pads = known.size(node.inputs[0], axis), setting(node, known, "pads", 1) or []
    place = _place(node, axis, setting(node, known, "axes", 3))
    return size if place is None else f.add(size, f.add(*pads[place :: len(pads) // 2]))


def _resize(node: ir.Node, axis: int, known: Known) -> Term:
    attributes = node.attributes
    stretches = attributes.get_string("keep_aspect_ratio_policy", "stretch") == "stretch"
    crops = attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
    if crops or not stretches:
        raise Unknown
    if (place := _place(node, axis, setting(node, known, "axes", 4))) is None:
        return known.size(node.inputs[0], axis)
    if sizes := setting(node, known, "sizes", 3):
        return sizes[place]
    scales = setting(node, known, "scales", min(len(node.inputs) - 1, 2)) or []
    size, scale = known.size(node.inputs[0], axis), scales[place]
    return size if scale == 1 else f.apply(np.floor, f.apply(in_float32, f.multiply(size, scale)))


def _reshape(node: ir.Node, axis: int, known: Known) -> Term:
    data, target = node.inputs[0], list(known.numbers(node.inputs[1]).flat)
    copies = not node.attributes.get_int("allowzero", 0)

    def stated(index: int) -> Term:
        term = target[index]
        if not copies or index >= rank(data) or (isinstance(term, float) and term):
            return term
        own = known.size(data, index)
        if term and {*f.factors(term)[1]} <= {*f.factors(own)[1]}:  # A 0 would copy a 0.
            return term
        return f.add(term, f.multiply(f.negation(f.unequal(term, 0)), own))

    if isinstance(target[axis], float) and target[axis] >= 0:
        return stated(axis)
    if target[axis] != -1 and -1 in target:
        return stated(axis)
    held = product(known.size(data, index) for index in range(rank(data)))
    rest = quotient(held, product(stated(i) for i in range(len(target)) if i != axis))
    return f.choice(f.less(target[axis], 0), rest, stated(axis))


def _flatten(node: ir.Node, axis: int, known: Known) -> Term:
    axes, cut = range(rank(node.inputs[0])), node.attributes.get_int("axis", 1)
    return product(known.size(node.inputs[0], i) for i in (axes[cut:] if axis else axes[:cut]))


def _concat(node: ir.Node, axis: int, known: Known) -> Term:
    if axis != node.attributes.get_int("axis", 0) % rank(node.inputs[0]):
        return known.size(node.inputs[0], axis)
    return functools.reduce(f.add, (known.size(value, axis) for value in node.inputs))


def _broadcast(node: ir.Node, axis: int, known: Known) -> Term:
    back = axis - rank(node.outputs[0])
    operands = node.inputs[:1] if node.op_type == "Expand" else node.inputs
    if node.op_type == "MatMul" and (back >= -2 or min(map(rank, operands)) < 2):
        raise Unknown
    sizes = [known.size(value, rank(value) + back) for value in operands if rank(value) >= -back]
    if node.op_type == "Expand":
        sizes += list(known.numbers(node.inputs[1]).flat)[::-1][-back - 1 : -back]
    return functools.reduce(_spread, sizes)


def _spread(a: Term, b: Term) -> Term:
    """Return the size of two axes that are broadcast together: 0 wins over 1, as all others do."""
    if a is b or 1 in (a, b):
        return b if a == 1 else a
    return f.multiply(f.larger(a, b), f.smaller(f.smaller(a, b), 1))


def _range(node: ir.Node, axis: int, known: Known) -> Term:
    start, limit, step = (known.numbers(value).flat[0] for value in node.inputs)
    return f.larger(f.divide_up(f.subtract(limit, start), step), 0)


def _blocks(node: ir.Node, axis: int, known: Known) -> Term:
    size, block = known.size(node.inputs[0], axis), node.attributes.get_int("blocksize", 1)
    grows = (axis == 1) == (node.op_type == "SpaceToDepth")
    return (f.multiply if grows else f.divide_down)(size, (1, block**2, block, block)[axis])


def _tile(node: ir.Node, axis: int, known: Known) -> Term:
    return f.multiply(known.size(node.inputs[0], axis), known.numbers(node.inputs[1])[axis])


def _frames(node: ir.Node, axis: int, known: Known) -> Term:
    if axis != 1:
        raise Unknown
    lengths = setting(node, known, "frame_length", 3) or [known.size(node.inputs[2], 0)]
    room = f.subtract(known.size(node.inputs[0], 1), lengths[0])
    return f.add(f.divide_down(room, known.numbers(node.inputs[1]).flat[0]), 1)


_WINDOWS = "AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool"
_BROADCASTING = (
    "Add", "And", "Div", "Equal", "Expand", "Greater", "GreaterOrEqual", "Less", "LessOrEqual",
    "MatMul", "Max", "Mean", "Min", "Mod", "Mul", "Or", "Pow", "Sub", "Sum", "Where", "Xor",
)  # fmt: skip

RULES: dict[str, Callable[[ir.Node, int, Known], Term]] = {
    **dict.fromkeys(_WINDOWS, _window),
    **dict.fromkeys(_BROADCASTING, _broadcast),
    "Concat": _concat,
    "ConstantOfShape": lambda node, axis, known: known.numbers(node.inputs[0])[axis],
    "DepthToSpace": _blocks,
    "Flatten": _flatten,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "STFT": _frames,
    "Slice": _slice,
    "SpaceToDepth": _blocks,
    "Tile": _tile,
    "Upsample": _resize,
}
