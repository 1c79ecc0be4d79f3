"""A transposed convolution with a larger kernel than stride becomes a plain one and a shuffle.

Each place within a stride gets filters of its own, so no zero is ever multiplied.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.convolution import (
    TO_THE_END,
    Convolution,
    any_convolution,
    by_phase,
    interleaved,
    interleaved_steps,
)


@rewrite(order=190, timed_only=True)
def sub_pixel(node: ir.Node, add: Form) -> ir.Value | None:
    conv = any_convolution(node, "ConvTranspose")
    return _by_phases(conv, add, interleaved) if conv else None


@rewrite(order=75)
def sub_pixel_1d(node: ir.Node, add: Form) -> ir.Value | None:
    """In 1-D the shuffle is free, so it needs no timing."""
    conv = any_convolution(node, "ConvTranspose")
    return _by_phases(conv, add, interleaved_steps) if conv and len(conv.kernel) == 1 else None


def _by_phases(conv: Convolution, add: Form, shuffle: Callable[..., ir.Value]) -> ir.Value | None:
    if not conv.is_dense or set(conv.strides) == {1} or conv.kernel == conv.strides:
        return None
    kernel, strides, rank = np.array(conv.kernel), np.array(conv.strides), len(conv.kernel)
    taps = -(-kernel // strides)
    extra = np.array(add.node.attributes.get_ints("output_padding", [0] * rank))
    if (spare := taps * strides - kernel - extra + conv.pads[rank:]).min() < 0:
        return None
    weight, bias = by_phase(conv), conv.tiled_bias(int(strides.prod()))
    packed = add("Conv", conv.data, weight, *bias, pads=(taps - 1).tolist() * 2)
    whole = shuffle(add, packed, conv.strides, conv.weight.shape[1])
    ends = [-int(each) or TO_THE_END for each in spare]
    return add("Slice", whole, conv.pads[:rank], ends, list(range(2, 2 + rank)))
