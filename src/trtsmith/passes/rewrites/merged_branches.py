"""Parallel branches that are linear in one input become one convolution.

RepVGG, MobileOne and FastViT are trained with such branches. A scale behind them joins too.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.convolution import Convolution, any_convolution


@rewrite(order=15, by_layer=False)
def merged_branches(node: ir.Node, add: Form) -> ir.Value | None:
    dtype = node.outputs[0].dtype
    if node.op_type not in ("Add", "Mul", "Sub") or dtype is None:
        return None
    for side, (own, other) in enumerate((node.inputs, node.inputs[::-1])):
        if not (own and other and (conv := _only_read_here(own))):
            continue
        if node.op_type == "Mul":
            merged = _scaled(conv, constant(other))
        else:
            signs = (1, -1 if node.op_type == "Sub" else 1)[:: -1 if side else 1]
            branch = _only_read_here(other) or _as_convolution(other, conv)
            merged = branch and _summed((conv, branch), signs)
        if merged and (arrays := _rounded(merged, dtype)):
            return add("Conv", merged.data, *arrays, group=merged.groups, **merged.window)
    return None


def _rounded(conv: Convolution, dtype: ir.DataType) -> list[np.ndarray] | None:
    """Return its weights and bias in this type, unless a scale has taken them out of its range."""
    arrays = []
    for exact in (conv.weight, *conv.tiled_bias(1)):
        with np.errstate(all="ignore"):
            arrays.append(exact.astype(dtype.numpy()))
            lost = np.linalg.norm(arrays[-1].astype(np.float64) - exact)
        if not lost <= 2 * float(dtype.eps) * np.linalg.norm(exact):
            return None
    return arrays


def _only_read_here(value: ir.Value) -> Convolution | None:
    """Read the convolution that gives it, in FP64 and with a bias."""
    maker = value.producer()
    conv = any_convolution(maker) if maker and not maker.domain else None
    if conv is None or len(value.uses()) > 1 or value.is_graph_output():
        return None
    bias = np.zeros(len(conv.weight)) if conv.bias is None else conv.bias.astype(np.float64)
    return replace(conv, weight=conv.weight.astype(np.float64), bias=bias)


def _scaled(conv: Convolution, factor: np.ndarray | None) -> Convolution | None:
    if factor is None or factor.ndim > conv.weight.ndim or conv.bias is None:
        return None
    shape = (1,) * (conv.weight.ndim - factor.ndim) + factor.shape
    if factor.size != shape[1] or shape[1] not in (1, len(conv.weight)):
        return None
    scale = factor.astype(np.float64).ravel()
    return replace(conv, weight=(conv.weight.T * scale).T, bias=conv.bias * scale)


def _as_convolution(value: ir.Value, like: Convolution) -> Convolution | None:
    """Read the input's BatchNorm, or the input itself. A dense convolution adds that for free."""
    (filters, width), rank = like.weight.shape[:2], len(like.kernel)
    scale, bias, maker = np.ones(filters), np.zeros(filters), value.producer()
    if filters != width * like.groups or set(like.strides) != {1}:
        return None
    if value is not like.data:
        if not maker or maker.op_type != "BatchNormalization" or maker.inputs[0] is not like.data:
            return None
        arrays = [a.astype(np.float64) for a in map(constant, maker.inputs[1:]) if a is not None]
        if len(arrays) != 4 or len(maker.outputs) > 1:
            return None
        gain, shift, mean, variance = arrays
        scale = gain / np.sqrt(variance + maker.attributes.get_float("epsilon", 1e-5))
        bias = shift - mean * scale
    elif like.groups == 1:
        return None
    weight = (np.eye(width)[np.arange(filters) % width].T * scale).T
    ones = (1,) * rank
    return replace(
        like, weight=weight.reshape(filters, width, *ones), bias=bias, pads=(0,) * 2 * rank
    )


def _summed(both: tuple[Convolution, Convolution], signs: tuple[int, ...]) -> Convolution | None:
    """One kernel must lie within the other, so that the sum costs no more than that one."""
    (large, first), (small, second) = sorted(
        zip(both, signs, strict=True), key=lambda each: -each[0].weight.size
    )
    if large.data is not small.data or large.weight.shape[:2] != small.weight.shape[:2]:
        return None
    if large.strides != small.strides or {*large.dilations, *small.dilations} != {1}:
        return None
    margins = np.subtract(large.pads, small.pads).reshape(2, -1)
    if margins.min() < 0 or (margins.sum(0) != np.subtract(large.kernel, small.kernel)).any():
        return None
    assert large.bias is not None and small.bias is not None
    inner = np.pad(small.weight, [(0, 0), (0, 0), *margins.T])
    weight, bias = first * large.weight + second * inner, first * large.bias + second * small.bias
    return replace(large, weight=weight, bias=bias)
