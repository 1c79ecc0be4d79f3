"""What the rules need to know of a convolution, and what several of them do to one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form

TO_THE_END = 2**31 - 1  # For a Slice.


@dataclass(frozen=True)
class Convolution:
    data: ir.Value
    weight: np.ndarray
    bias: np.ndarray | None
    strides: tuple[int, ...]
    pads: tuple[int, ...]  # Ahead of each axis, and then behind each.
    dilations: tuple[int, ...]
    groups: int

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.weight.shape[2:]

    @property
    def is_dense(self) -> bool:
        return self.groups == 1 and set(self.dilations) == {1}

    @property
    def window(self) -> dict[str, tuple[int, ...]]:
        """The attributes with which another Conv moves its kernel as this one does."""
        return {"strides": self.strides, "pads": self.pads, "dilations": self.dilations}

    def tiled_bias(self, times: int) -> list[np.ndarray]:
        """Return the bias input, if any, for this many sets of the filters."""
        return [] if self.bias is None else [np.tile(self.bias, times)]


def any_convolution(node: ir.Node, op: str = "Conv") -> Convolution | None:
    """Read one that has constant weights and explicit padding."""
    if node.op_type != op:
        return None
    data, weight, bias = (*node.inputs, None)[:3]
    weights, attributes = constant(weight), node.attributes
    if (
        data is None
        or weights is None
        or (bias is not None and constant(bias) is None)
        or attributes.get_string("auto_pad", "NOTSET") not in ("NOTSET", "VALID")
        or "output_shape" in attributes
    ):
        return None
    rank = weights.ndim - 2
    strides, pads, dilations = (
        tuple(attributes.get_ints(name, usual))
        for name, usual in (
            ("strides", [1] * rank),
            ("pads", [0, 0] * rank),
            ("dilations", [1] * rank),
        )
    )
    groups = attributes.get_int("group", 1)
    return Convolution(data, weights, constant(bias), strides, pads, dilations, groups)


def plain_convolution(node: ir.Node) -> Convolution | None:
    """Read one that also is 2-D, with one group and no dilation."""
    conv = any_convolution(node)
    return conv if conv and conv.is_dense and len(conv.kernel) == 2 else None


def with_merged_groups(add: Form, conv: Convolution, count: int) -> ir.Value:
    """Make one group of every `count`, with zeros between their weights."""
    filters, width = conv.weight.shape[:2]
    weight = np.zeros((filters, count, width, *conv.kernel), conv.weight.dtype)
    own = np.arange(filters) // (filters // conv.groups) % count
    weight[np.arange(filters), own] = conv.weight
    merged = weight.reshape(filters, -1, *conv.kernel)
    return add(
        "Conv", conv.data, merged, *conv.tiled_bias(1), group=conv.groups // count, **conv.window
    )


def by_phase(conv: Convolution) -> np.ndarray:
    """Turn a transposed convolution's weights into filters for each place within a stride."""
    (channels, filters), rank = conv.weight.shape[:2], len(conv.kernel)
    pairs = list(zip(conv.kernel, conv.strides, strict=True))
    weight = np.pad(conv.weight, [(0, 0), (0, 0), *((0, -size % step) for size, step in pairs)])
    split = [n for size, step in pairs for n in (-(-size // step), step)]
    taps, phases = range(2, 2 + 2 * rank, 2), range(3, 3 + 2 * rank, 2)
    weight = np.flip(weight.reshape(channels, filters, *split), tuple(taps))
    return weight.transpose(*phases, 1, 0, *taps).reshape(-1, channels, *split[::2])


def interleaved(add: Form, packed: ir.Value, strides: Sequence[int], filters: int) -> ir.Value:
    """Move each phase from the channels to its place, as DepthToSpace does in two dimensions."""
    if (rank := len(strides)) == 2 and strides[0] == strides[1]:
        return add("DepthToSpace", packed, blocksize=strides[0], mode="DCR")
    sizes = add("Gather", add("Shape", packed), list(range(2, 2 + rank)))
    split = add("Reshape", packed, add("Concat", [0, *strides, filters], sizes, axis=0))
    order = [0, 1 + rank, *(axis for i in range(rank) for axis in (2 + rank + i, 1 + i))]
    joined = add("Concat", [0, filters], add("Mul", sizes, list(strides)), axis=0)
    return add("Reshape", add("Transpose", split, perm=order), joined)


def interleaved_steps(
    add: Form, packed: ir.Value, strides: Sequence[int], filters: int
) -> ir.Value:
    """Do the same in 1-D. With the channels last, as convolutions leave them, nothing moves."""
    length = add("Mul", add("Gather", add("Shape", packed), [2]), strides[0])
    steps = add("Transpose", packed, perm=[0, 2, 1])
    steps = add("Reshape", steps, add("Concat", [0], length, [filters], axis=0))
    return add("Transpose", steps, perm=[0, 2, 1])


def pad_channels(
    add: Form, data: ir.Value, weight: np.ndarray, multiple: int
) -> tuple[ir.Value, np.ndarray]:
    """Give an input and its weights zero channels, up to this multiple."""
    if spare := -weight.shape[1] % multiple:
        ends = [spare if axis == 1 else 0 for axis in range(weight.ndim)]
        data = add("Pad", data, [0] * weight.ndim + ends)
        weight = np.pad(weight, [(0, end) for end in ends])
    return data, weight


def fixed_sizes(value: ir.Value | None) -> tuple[int, ...] | None:
    """Return the sizes after the batch axis, if all are known."""
    if value is None or value.shape is None:
        return None
    sizes = tuple(size for size in value.shape[1:] if isinstance(size, int))
    return sizes if len(sizes) == len(value.shape) - 1 else None
