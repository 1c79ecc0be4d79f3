"""A product with, or a lookup in, weights that are stored in blocks of a few bits."""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import lowering, quantised
from trtsmith.passes.lowerings.operands import operands, plus


@lowering("com.microsoft::GatherBlockQuantized", "com.microsoft::MatMulNBits")
def ort_block_quantised(node: ir.Node, add: Form) -> ir.Value | None:
    gathers, attributes = node.op_type == "GatherBlockQuantized", node.attributes
    first, second, *rest = operands(node, 4)
    given = first if gathers else second, *rest
    packed, scales, zeros = map(constant, given)
    bits = attributes.get_int("bits", 4)
    unknown = packed is None or any(each and constant(each) is None for each in given)
    if unknown or 8 % bits or not quantised.is_integer(given[0]):
        return None
    if attributes.get_int("weight_prepacked", 0) or any(node.inputs[4:5]):
        return None
    assert packed is not None and scales is not None
    add.notes.append("Its weights are unpacked to floats, so the engine is larger than the file.")
    block = attributes.get_int("block_size", 128)
    if gathers:
        table = _floats(packed, scales, zeros, bits, block, attributes.get_int("quantize_axis", 1))
        return add("Gather", table, second, axis=attributes.get_int("gather_axis", 0))
    count, depth = attributes["N"].as_int(), attributes["K"].as_int()
    packed, scales = packed.reshape(count, -1), scales.reshape(count, -1)
    zeros = None if zeros is None else zeros.reshape(count, -1)
    weight = _floats(packed, scales, zeros, bits, block, 1)[:, :depth]
    return plus(add, add("MatMul", first, weight.T), *node.inputs[5:6])


def _floats(
    packed: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray | None,
    bits: int,
    block: int,
    axis: int,
) -> np.ndarray:
    values = _unpacked(packed, bits)
    blocks = np.arange(values.shape[axis]) // block
    if zeros is not None:
        values -= _unpacked(zeros, bits).take(blocks, axis)
    elif packed.dtype == np.uint8:
        values -= 1 << (bits - 1)
    values *= scales.take(blocks, axis)
    return values


def _unpacked(array: np.ndarray, bits: int) -> np.ndarray:
    """Spread bytes along the last axis, their low bits first. Other types hold one value each."""
    if array.dtype == np.uint8:
        fields = (array[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & ((1 << bits) - 1)
        array = fields.reshape(*array.shape[:-1], -1)
    return array.astype(np.float32)
