"""DFT is a product with a matrix of cosines and sines."""

import math

import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form
from trtsmith.graph.terms import FLOAT, Term, is_typed, operands
from trtsmith.passes.lowerings import lowering


@lowering("DFT", settings=(2,))  # The axis.
def dft(node: ir.Node, add: Form) -> ir.Value | None:
    x, length, given = operands(node, add, 3)
    default = node.attributes.get_int("axis", 1 if add.opset < 20 else -2)
    axis = default if given is None else constant(given.value)
    if not is_typed(node) or axis is None:
        return None
    inverse, onesided = (bool(node.attributes.get_int(name)) for name in ("inverse", "onesided"))
    axis, last = int(axis) % x.rank, x.rank - 1
    size, parts = x.wide.size(axis), x.size(last)
    if length is None:
        length = 2 * (size - 1) if inverse and onesided else size
    length = length.wide.to(size.dtype).op("Squeeze")
    half = length / 2 + 1
    read = size.at_most(half if inverse and onesided else length)
    made = half if onesided and not inverse else length
    matrix = _matrix(read, made, length, inverse, onesided).to(x.dtype).take(parts.count(), 1)
    order = [each for each in range(last) if each != axis] + [axis, last]
    rows = x.op("Slice", [0], read.unsqueeze(0), [axis]).transpose(*order)
    others, results = rows.sizes(0, -2), matrix.size(3)
    y = rows.reshape(others, read * parts) @ matrix.reshape(read * parts, made * results)
    return y.reshape(others, made, results).transpose(*map(order.index, range(last + 1))).value


def _matrix(read: Term, made: Term, length: Term, inverse: bool, onesided: bool) -> Term:
    """Return it as inputs, their real and imaginary part, outputs, and their parts."""
    inputs = read.count().trailing(3)
    turns = (inputs * made.count().trailing(1) % length).to(FLOAT) / length.to(FLOAT)
    angles = (turns - turns.op("Round")) * (2 * math.pi if inverse else -2 * math.pi)
    cosines, sines = angles.op("Cos"), angles.op("Sin")
    matrix = cosines.op("Concat", -sines, axis=1)
    if inverse and onesided:  # The result is real, and most inputs stand for their mirrors too.
        matrix = matrix.where((2 * inputs % length).equals(0), 2 * matrix)
    else:
        matrix = matrix.op("Concat", sines.op("Concat", cosines, axis=1), axis=3)
    return matrix / length.to(FLOAT) if inverse else matrix
