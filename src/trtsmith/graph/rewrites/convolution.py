"""What the rules need to know of a 2-D convolution."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.edit import Add


@dataclass(frozen=True)
class Convolution:
    data: ir.Value
    weight: np.ndarray
    bias: np.ndarray | None
    strides: tuple[int, ...]
    pads: tuple[int, ...]  # Top, left, bottom, right.

    def tiled_bias(self, times: int) -> list[np.ndarray]:
        """Return the bias input, if any, for this many sets of the filters."""
        return [] if self.bias is None else [np.tile(self.bias, times)]


def plain_convolution(node: ir.Node, op: str = "Conv") -> Convolution | None:
    """Read one that has constant weights, explicit padding, one group and no dilation."""
    if node.op_type != op:
        return None
    data, weight, bias = (*node.inputs, None)[:3]
    weights, attributes = constant(weight), node.attributes
    if (
        data is None
        or weights is None
        or weights.ndim != 4
        or (bias is not None and constant(bias) is None)
        or attributes.get_int("group", 1) != 1
        or attributes.get_string("auto_pad", "NOTSET") not in ("NOTSET", "VALID")
        or set(attributes.get_ints("dilations", [1])) != {1}
        or any(attributes.get_ints("output_padding", []))
        or "output_shape" in attributes
    ):
        return None
    strides, pads = attributes.get_ints("strides", [1, 1]), attributes.get_ints("pads", [0] * 4)
    return Convolution(data, weights, constant(bias), tuple(strides), tuple(pads))


def pad_channels(
    add: Add, data: ir.Value, weight: np.ndarray, multiple: int
) -> tuple[ir.Value, np.ndarray]:
    """Give an input and its weights zero channels, up to this multiple."""
    if spare := -weight.shape[1] % multiple:
        data = add("Pad", data, [0, 0, 0, 0, 0, spare, 0, 0])
        weight = np.pad(weight, [(0, 0), (0, spare), (0, 0), (0, 0)])
    return data, weight


def fixed_sizes(value: ir.Value | None) -> tuple[int, ...] | None:
    """Return the sizes after the batch axis, if all are known."""
    if value is None or value.shape is None:
        return None
    sizes = tuple(size for size in value.shape[1:] if isinstance(size, int))
    return sizes if len(sizes) == len(value.shape) - 1 else None
