"""Quantised tensors as floats that hold whole numbers, called steps here.

A rule's result is cast to its integer type, and the next rule reads the steps behind that cast, so
integers remain only at the graph's edges. All that rounds stays in FP32.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.edit import WIDE
from trtsmith.graph.form import Form
from trtsmith.passes.lowerings.operands import as_float, operands
from trtsmith.passes.repairs.foreign_quantisation import PASSING

_Type = ir.DataType
_SHRINK = np.float32(2**-14)  # With it, 8-bit steps are exact in FP16, and their sums fit.

Steps = ir.Value | np.ndarray


def is_integer(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_integer()


def steps(add: Form, value: ir.Value) -> Steps:
    """Return a tensor's integers as floats. Those of a constant are an array."""
    if (stored := constant(value)) is not None:
        return stored.astype(np.float32)
    node, add = value.producer(), add.wide
    if node and not node.domain and node.inputs and (source := node.inputs[0]):
        if node.op_type == "Cast" and WIDE in str(node.name) and source.dtype == _Type.FLOAT:
            return source
        if node.op_type == "QuantizeLinear" and value.dtype:
            return quantise(node, add, value.dtype)
        if node.op_type in PASSING and len(node.outputs) == 1:
            return add(node.op_type, steps(add, source), *node.inputs[1:], **node.attributes)
    return as_float(add, value)


def _apply(add: Form, op: str, a: Any, b: Any) -> Steps:
    """Compute in FP32: here if both are arrays, as weights are too large to be folded later."""
    if isinstance(a, ir.Value) or isinstance(b, ir.Value):
        return add.wide(op, a, b)
    return np.asarray({"Mul": np.multiply, "Sub": np.subtract}[op](a, b))


def laid_out(add: Form, value: ir.Value | None, trailing: int = 0) -> Steps | None:
    """Shape a scale or a zero point, which may have one value for each channel, to broadcast.

    `trailing` axes follow that of the channels.
    """
    if value is None:
        return None
    floats = steps(add, value) if is_integer(value) else constant(value)
    floats = value if floats is None else floats
    single = value.shape is not None and all(size == 1 for size in value.shape)
    if not single and (not trailing or (value.shape is not None and len(value.shape) > 1)):
        return floats
    shape = [] if single else [-1, *[1] * trailing]
    if isinstance(floats, ir.Value):
        return add.wide("Reshape", floats, shape)
    return floats.reshape(shape)


def centred(add: Form, value: ir.Value, zero: ir.Value | None, trailing: int = 0) -> Steps:
    """Return the steps from the zero point."""
    return _from_zero(add, steps(add, value), laid_out(add, zero, trailing))


def _from_zero(add: Form, values: Steps, zero: Steps | None) -> Steps:
    idle = zero is None or (isinstance(zero, np.ndarray) and not zero.any())
    return values if idle else _apply(add, "Sub", values, zero)


def real(add: Form, value: ir.Value, scale: ir.Value, zero: ir.Value | None) -> ir.Value:
    """Dequantise a tensor that has one scale."""
    return _value(add, _apply(add, "Mul", centred(add, value, zero), laid_out(add, scale)))


def _value(add: Form, given: Steps) -> ir.Value:
    return given if isinstance(given, ir.Value) else add.editor.constant(add.node, given)


def rounded(add: Form, unrounded: ir.Value, zero: Steps | None, dtype: ir.DataType) -> ir.Value:
    """Round to the nearest step, move by the zero point, and saturate."""
    add = add.wide
    values = add("Round", unrounded)
    values = values if zero is None else add("Add", values, zero)
    return add("Clip", values, np.float32(dtype.min), np.float32(dtype.max))


def stored(add: Form, values: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Give steps their integer type."""
    return add.wide("Cast", values, to=int(dtype))


def requantised(
    add: Form, values: ir.Value, scale: ir.Value, zero: ir.Value | None, dtype: ir.DataType
) -> ir.Value:
    """Quantise real values with one scale."""
    unrounded = add.wide("Div", values, laid_out(add, scale))
    return stored(add, rounded(add, unrounded, laid_out(add, zero), dtype), dtype)


def spread(node: ir.Node, add: Form) -> list[Steps | None]:
    """Return the scale and the zero point of a Q or DQ node, shaped to go with its data."""
    data, *given = operands(node, 3)
    axis, block = node.attributes.get_int("axis", 1), node.attributes.get_int("block_size", 0)
    if not block:
        trailing = 0 if data.shape is None else max(len(data.shape), 1) - 1
        return [laid_out(add, each, trailing - axis % (trailing + 1)) for each in given]
    found = [each and (steps(add, each) if is_integer(each) else each) for each in given]
    if data.const_value is not None and all(not v or v.const_value is not None for v in given):
        blocks = np.arange(data.shape[axis]) // block
        return [v and v.const_value.numpy().astype(np.float32).take(blocks, axis) for v in given]
    length = add("Gather", add("Shape", data), axis)
    index = add("Div", add("Range", 0, length, 1), block)
    return [v if v is None else add.wide("Gather", v, index, axis=axis) for v in found]


def quantise(node: ir.Node, add: Form, dtype: ir.DataType) -> ir.Value:
    """Return the steps that a QuantizeLinear gives."""
    (scale, zero), data = spread(node, add), operands(node, 1)[0]
    data = as_float(add.wide, data) if is_integer(data) else data
    return rounded(add, add.wide("Div", data, scale), zero, dtype)


def dequantise(node: ir.Node, add: Form, data: ir.Value) -> ir.Value:
    """Return what a DequantizeLinear gives for `data`."""
    scale, zero = spread(node, add)
    return _value(add, _apply(add, "Mul", _from_zero(add, steps(add, data), zero), scale))


def quantise_dynamically(add: Form, x: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Return the steps, the scale and the zero point that fit a tensor's own range into UINT8."""
    add, nought, top = add.wide, np.float32(0), np.float32(255)
    low = add("Min", add("ReduceMin", x, keepdims=0), nought)
    high = add("Max", add("ReduceMax", x, keepdims=0), nought)
    scale = add("Div", add("Sub", high, low), top)
    scale = add("Where", add("Equal", high, low), np.float32(1), scale)
    zero = rounded(add, add("Div", add("Neg", low), scale), None, _Type.UINT8)
    return rounded(add, add("Div", x, scale), zero, _Type.UINT8), scale, zero


def product(add: Form, op: str, a: Steps, b: Steps, **attributes: Any) -> ir.Value:
    """Multiply steps by steps. The product may be narrowed, which only rounds its sums."""
    sums = add(op, a, _apply(add, "Mul", b, _SHRINK), **attributes)
    return add.wide("Mul", sums, np.reciprocal(_SHRINK))


def integer_product(add: Form, op: str, a: Steps, b: Steps, **attributes: Any) -> ir.Value:
    """Give INT32 sums. Where they are only read as floats, those readers take a plain product."""
    result = add.node.outputs[0]
    readers = result.consumers()
    if not result.is_graph_output() and all(map(_casts_to_float, readers)):
        sums = product(add, op, a, b, **attributes)
        for reader in readers:
            _keep_scaling_wide(add, reader.outputs[0])
            add.at(reader).replace(sums)
        return stored(add, sums, _Type.INT32)
    add, sixteen = add.wide, np.float32(16)  # By halves, FP32 holds sums of 4,096 products.
    high = add("Floor", add("Div", a, sixteen))
    upper, lower = (
        add("Cast", add("Round", add(op, half, b, **attributes)), to=int(_Type.INT32))
        for half in (high, add("Sub", a, add("Mul", high, sixteen)))
    )
    return add("Add", add("Mul", upper, np.int32(16)), lower)


def _keep_scaling_wide(add: Form, sums: ir.Value) -> None:
    """Keep wide the source's nodes that scale sums down, and those that make the tiny factor."""
    for node in sums.consumers():
        for each in (*node.predecessors(), node) if node.op_type in ("Div", "Mul") else ():
            if each.op_type in ("Div", "Mul") and WIDE not in str(each.name):
                add.at(each).replace(add.at(each).wide(each.op_type, *each.inputs))


def _casts_to_float(node: ir.Node) -> bool:
    return node.op_type == "Cast" and node.attributes.get_int("to") == _Type.FLOAT


def scaled(add: Form, sums: ir.Value, *scales: Any, over: Any = None) -> ir.Value:
    """Multiply by the product of the scales, or by its ratio to another."""
    add, factor = add.wide, scales[0]
    for scale in scales[1:]:
        factor = add("Mul", factor, scale)
    return add("Mul", sums, factor if over is None else add("Div", factor, over))
