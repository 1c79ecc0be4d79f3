"""A convolution with few filters on a large input computes several columns at once, as 64 filters.

That is more arithmetic, but Hopper's fast convolution kernels start at 64 filters. It is for 3x3
kernels with 32 filters, and for 1-D ones with up to 32, as at the end of a vocoder.
"""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.convolution import (
    Convolution,
    any_convolution,
    fixed_sizes,
    interleaved_steps,
)

_FILTERS, _MOST_COLUMNS = 32, 8
_LEAST_PIXELS = 128 * 128  # Below this, the copy that unpairs the columns eats the gain.


@rewrite(order=90, targets=("sm90",))
def paired_columns(node: ir.Node, add: Form) -> ir.Value | None:
    conv = any_convolution(node)
    if conv is None or not conv.is_dense or set(conv.strides) != {1}:
        return None
    return _in_1d(conv, add) if len(conv.kernel) == 1 else _in_2d(conv, add)


def _in_1d(conv: Convolution, add: Form) -> ir.Value | None:
    """A length that is not fixed counts as large."""
    (filters, channels, taps), (before, after) = conv.weight.shape, conv.pads
    (*_, length), growth = fixed_sizes(conv.data) or [None], before + after - taps + 1
    if filters > _FILTERS or taps < 3 or channels % 8 or (length or np.inf) < _LEAST_PIXELS:
        return None
    count = min(2 * _FILTERS // filters, _MOST_COLUMNS)
    spare = count - 1 if length is None else -(length + growth) % count
    packed = _side_by_side(conv, add, count, [before, after + spare])
    whole = interleaved_steps(add, packed, [count], filters)
    if not spare:
        return whole
    end = add("Add", add("Gather", add("Shape", conv.data), [2]), growth)
    return add("Slice", whole, [0], end, [2])


def _in_2d(conv: Convolution, add: Form) -> ir.Value | None:
    if len(sizes := fixed_sizes(conv.data) or ()) != 3:
        return None
    channels, height, width = sizes
    if conv.weight.shape != (_FILTERS, channels, 3, 3) or set(conv.pads) != {1}:
        return None
    if channels < _FILTERS or width % 2 or height * width < _LEAST_PIXELS:
        return None
    pixels = add("Transpose", _side_by_side(conv, add, 2, [1] * 4), perm=[0, 2, 3, 1])
    pixels = add("Reshape", pixels, [0, height, width, _FILTERS])
    return add("Transpose", pixels, perm=[0, 3, 1, 2])


def _side_by_side(conv: Convolution, add: Form, count: int, pads: list[int]) -> ir.Value:
    others = [(0, 0)] * (conv.weight.ndim - 1)
    shifted = [np.pad(conv.weight, [*others, (at, count - 1 - at)]) for at in range(count)]
    weight, strides = np.concatenate(shifted), [*conv.strides[:-1], count]
    return add("Conv", conv.data, weight, *conv.tiled_bias(count), pads=pads, strides=strides)
