"""Symmetric Q/DQ nodes, placed where TensorRT fuses them.

A quantised layer gets weights stored per output channel and, unless only weights are asked for, a
quantised input. A convolution that feeds a residual Add also has the skip branch quantised, so that
the Add can join its kernel. Biases stay float.
"""

from collections.abc import Collection, Mapping

import ml_dtypes
import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.edit import Editor
from trtsmith.graph.tidy import drop_unused

OPSET = 19  # The first with FP8, and with FP16 scales.
_FORMATS = {"int8": (np.int8, 127), "fp8": (ml_dtypes.float8_e4m3fn, 448)}


def layers(model: ir.Model) -> list[ir.Node]:
    """The main graph's convolutions and matrix products that have constant weights."""
    return [node for node in model.graph if _channel_axis(node) is not None]


def _channel_axis(node: ir.Node) -> int | None:
    if node.domain or node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        return None
    data, weight = node.inputs[0], constant(node.inputs[1])
    if weight is None or weight.dtype != np.float32 or constant(data) is not None:
        return None
    if node.op_type == "Conv":
        return 0
    if node.op_type == "ConvTranspose":
        return 1 if node.attributes.get_int("group", 1) == 1 else None
    return None if weight.ndim != 2 else 0 if node.attributes.get_int("transB", 0) else 1


def activation_uses(layer: ir.Node) -> list[tuple[ir.Node, int]]:
    """Where the layer needs a quantised activation, as a node and the index of its input."""
    end = layer
    while len(uses := end.outputs[0].uses()) == 1:
        user, index = next(iter(uses))
        if user.op_type == "BatchNormalization":
            end = user
            continue
        if layer.op_type == "Conv" and user.op_type == "Add":
            other = user.inputs[1 - index]
            assert other is not None
            # Of two convolutions that meet, the first input's takes the Add.
            if constant(other) is None and not (index == 1 and _ends_convolution(other)):
                return [(layer, 0), (user, 1 - index)]
        break
    return [(layer, 0)]


def _ends_convolution(value: ir.Value | None) -> bool:
    node = None if value is None or len(value.uses()) > 1 else value.producer()
    if node and node.op_type == "BatchNormalization":
        return _ends_convolution(node.inputs[0])
    return node is not None and node.op_type == "Conv"


def activations(model: ir.Model, skip: Collection[str] = ()) -> list[str]:
    """The tensors that need a calibrated range, if the layers in `skip` stay float."""
    chosen = (layer for layer in layers(model) if layer.name not in skip)
    uses = (use for layer in chosen for use in activation_uses(layer))
    return list(dict.fromkeys(str(node.inputs[index].name) for node, index in uses))  # type: ignore[union-attr]


def quantise(
    source: ir.Model, precision: str, ranges: Mapping[str, float], skip: Collection[str] = ()
) -> ir.Model:
    """A copy with Q/DQ nodes, but for the layers named in `skip`. `ranges` is by tensor name."""
    model = source.clone()
    editor = Editor(model)
    dtype, top = _FORMATS[precision.removesuffix("-weights")]
    chosen = [layer for layer in layers(model) if layer.name not in skip]
    wanted = {use for layer in chosen for use in activation_uses(layer) if precision in _FORMATS}
    done: dict[tuple[ir.Value, int | None], ir.Value] = {}

    def rounded_activation(user: ir.Node, value: ir.Value) -> ir.Value:
        scale = editor.constant(user, _scale(np.float32(ranges[str(value.name)]), top))
        zero = editor.constant(user, np.zeros((), dtype))
        stored = editor.before(user, "QuantizeLinear", value, scale, zero)
        stored.type = zero.type
        return editor.before(user, "DequantizeLinear", stored, scale, zero)

    def rounded_weight(user: ir.Node, value: ir.Value, axis: int) -> ir.Value:
        weight = constant(value)
        assert weight is not None
        others = tuple(other for other in range(weight.ndim) if other != axis)
        scale = _scale(np.abs(weight).max(others, keepdims=True), top)
        steps = np.clip(weight / scale, -top, top)
        steps = steps.round() if dtype == np.int8 else steps
        stored = editor.constant(user, steps.astype(dtype), f"{value.name}/{precision}")
        zero = np.zeros(scale.size, dtype)
        return editor.before(user, "DequantizeLinear", stored, scale.ravel(), zero, axis=axis)

    axes = {(layer, 1): _channel_axis(layer) for layer in chosen}
    for node in list(model.graph):
        for index, value in enumerate(node.inputs):
            if value is None or not ((node, index) in wanted or (node, index) in axes):
                continue
            axis = axes.get((node, index))
            if (value, axis) not in done:
                result = (
                    rounded_activation(node, value)
                    if axis is None
                    else rounded_weight(node, value, axis)
                )
                result.dtype, result.shape = ir.DataType.FLOAT, value.shape
                done[value, axis] = result
            node.replace_input_with(index, done[value, axis])
    drop_unused(model)
    return model


def scaled_in_fp32(model: ir.Model) -> set[str]:
    """The quantised matrix products, with their Q/DQ nodes.

    With FP16 scales, TensorRT-RTX 1.6.1 rounds their sums to FP16 before it scales them down,
    and they overflow.
    """
    names: set[str] = set()
    for node in model.graph:
        if node.op_type in ("MatMul", "Gemm"):
            scalers = [n for n in node.predecessors() if n.op_type == "DequantizeLinear"]
            if quantisers := [n for scaler in scalers for n in scaler.predecessors()]:
                names.update(str(n.name) for n in (node, *scalers, *quantisers))
    return names


def _scale(largest: np.ndarray | np.floating, top: int) -> np.ndarray:
    """Rounded up to a value that FP16 holds, so that narrowing the graph leaves it as it is."""
    exact = np.where(largest > 0, largest / top, 1).astype(np.float32)
    half = np.minimum(exact, 60_000).astype(np.float16)
    half = np.where(half < exact, np.nextafter(half, np.float16(np.inf)), half)
    return np.maximum(half.astype(np.float32), exact)
