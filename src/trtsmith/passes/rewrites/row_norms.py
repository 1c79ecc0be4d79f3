"""Recognises a LayerNorm or an RMSNorm along the last axis."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.passes.rewrites.activations import is_a, number
from trtsmith.passes.rewrites.normalisation import axes_of
from trtsmith.passes.rewrites.summing import uncast


@dataclass(frozen=True)
class RowNorm:
    data: ir.Value
    centres: bool
    epsilon: float
    gain: np.ndarray  # A vector in FP32, as is `shift`.
    shift: np.ndarray | None = None


def layer_norm(node: ir.Node | None) -> RowNorm | None:
    if not is_a(node, "LayerNormalization") or node.domain or len(node.outputs) > 1:
        return None
    data, *settings = filter(None, node.inputs)
    if not data.shape or node.attributes.get_int("axis", -1) not in (-1, len(data.shape) - 1):
        return None
    arrays = [a for a in map(constant, settings) if a is not None and a.shape == data.shape[-1:]]
    epsilon = node.attributes.get_float("epsilon", 1e-5)
    wide = (each.astype(np.float32) for each in arrays)
    return RowNorm(data, True, epsilon, *wide) if len(arrays) == len(settings) else None


def norm_ending_at(value: ir.Value) -> RowNorm | None:
    """Constant factors behind a norm count among its gain."""
    if not (node := uncast(value).producer()):
        return None
    for data, factor in _with_constant(node, "Mul"):
        is_along_rows = data.shape == value.shape and factor.shape[-1:] in ((), (factor.size,))
        if is_along_rows and (norm := norm_ending_at(data)):
            factor = factor.ravel().astype(np.float32)
            shift = None if norm.shift is None else norm.shift * factor
            return replace(norm, gain=norm.gain * factor, shift=shift)
    return layer_norm(node) or _rms_norm(node)


def spelled_layer_norm(node: ir.Node) -> RowNorm | None:
    """Read one that ends in this shift. Exporters spell it out for an opset before 17."""
    for scaled, shift in _with_constant(node, "Add"):
        norm = norm_ending_at(scaled)
        if not norm or norm.centres or shift.shape != norm.gain.shape:
            continue
        if is_a(centred := _maker(norm.data), "Sub"):
            data = uncast(centred.inputs[0])
            if (mean := _row_mean(_maker(centred.inputs[1]), data)) and uncast(mean) is data:
                return replace(norm, data=data, centres=True, shift=shift.astype(np.float32))
    return None


def _rms_norm(node: ir.Node) -> RowNorm | None:
    data, divisor = _as_quotient(node)
    if not (data and data.shape and isinstance(width := data.shape[-1], int)):
        return None
    for variance, epsilon in _with_constant(_maker(_operand_of(divisor, "Sqrt")), "Add"):
        if epsilon.size == 1 and _is_mean_square(_maker(variance), uncast(data)):
            return RowNorm(uncast(data), False, float(epsilon.item()), np.ones(width, np.float32))
    return None


def _as_quotient(node: ir.Node) -> tuple[ir.Value | None, ir.Value | None]:
    if is_a(node, "Div"):
        return node.inputs[0], node.inputs[1]
    for data, inverse in (node.inputs, node.inputs[::-1]) if is_a(node, "Mul") else ():
        if divisor := _operand_of(inverse, "Reciprocal"):
            return data, divisor
        if is_a(maker := _maker(inverse), "Div") and number(maker.inputs[0]) == 1:
            return data, maker.inputs[1]
    return None, None


def _row_mean(mean: ir.Node | None, like: ir.Value) -> ir.Value | None:
    """Return what it averages along the last axis, which stays."""
    if not (is_a(mean, "ReduceMean") and mean.attributes.get_int("keepdims", 1) and like.shape):
        return None
    axes = axes_of(mean)
    is_last = axes is not None and list(axes) in ([-1], [len(like.shape) - 1])
    return mean.inputs[0] if is_last else None


def _is_mean_square(mean: ir.Node | None, data: ir.Value) -> bool:
    if is_a(square := _maker(_row_mean(mean, data)), "Pow") and number(square.inputs[1]) == 2:
        return uncast(square.inputs[0]) is data
    return is_a(square, "Mul") and all(uncast(each) is data for each in square.inputs)


def _with_constant(node: ir.Node | None, op: str) -> list[tuple[ir.Value, np.ndarray]]:
    pairs = (node.inputs, node.inputs[::-1]) if is_a(node, op) else ()
    return [(a, array) for a, b in pairs if a and (array := constant(b)) is not None]


def _operand_of(value: ir.Value | None, op: str) -> ir.Value | None:
    return node.inputs[0] if is_a(node := _maker(value), op) else None


def _maker(value: ir.Value | None) -> ir.Node | None:
    return uncast(value).producer() if value else None
