"""The parts that ONNX Runtime's fused operators share: activations, norms and attention."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings.operands import as_float, as_integer, count_to, plus, size_of

CONVOLVING = "auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"
_PARAMETERS = {
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}
_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)


def activated(add: Form, x: ir.Value, name: str, parameters: Sequence[float]) -> ir.Value | None:
    if name == "Clip":
        return add("Clip", x, *map(np.float32, parameters))
    if name in _PARAMETERS:
        return add(name, x, **dict(zip(_PARAMETERS[name], parameters, strict=False)))
    return None if name else x


def gelu(add: Form, x: ir.Value) -> ir.Value:
    curve = add("Erf", add("Div", x, np.float32(math.sqrt(2))))
    return add("Mul", add("Mul", x, add("Add", curve, _ONE)), _HALF)


def fast_gelu(add: Form, x: ir.Value) -> ir.Value:
    slope = math.sqrt(2 / math.pi)
    bend = add("Mul", add("Mul", x, np.float32(0.044715 * slope)), x)
    curve = add("Tanh", add("Mul", x, add("Add", bend, np.float32(slope))))
    return add("Mul", add("Mul", x, _HALF), add("Add", curve, _ONE))


def inverse_rms(add: Form, x: ir.Value, axes: Sequence[int], epsilon: np.float32) -> ir.Value:
    mean = add("ReduceMean", add("Mul", x, x), list(axes))
    return add("Reciprocal", add("Sqrt", add("Add", mean, epsilon)))


def split_heads(add: Form, x: ir.Value, heads: int) -> ir.Value:
    """Turn (batch, time, hidden) into (batch, heads, time, size)."""
    hidden = None if x.shape is None else x.shape[-1]
    size = hidden // heads if isinstance(hidden, int) else -1
    return add("Transpose", add("Reshape", x, [0, 0, heads, size]), perm=[0, 2, 1, 3])


def join_heads(add: Form, x: ir.Value) -> ir.Value:
    return add("Reshape", add("Transpose", x, perm=[0, 2, 1, 3]), [0, 0, -1])


def attention_scores(node: ir.Node, add: Form, query: ir.Value, key: ir.Value) -> ir.Value:
    size = None if query.shape is None else query.shape[-1]
    scale: np.float32 | ir.Value
    if stated := node.attributes.get_float("scale", 0):
        scale = np.float32(stated)
    elif isinstance(size, int):
        scale = np.float32(size**-0.5)
    else:
        scale = add("Reciprocal", add("Sqrt", as_float(add, size_of(add, query, -1))))
    return add("MatMul", add("Mul", query, scale), add("Transpose", key, perm=[0, 1, 3, 2]))


def attend(
    node: ir.Node,
    add: Form,
    heads: Sequence[ir.Value],
    mask: ir.Value | None,
    bias: ir.Value | None,
) -> ir.Value | None:
    """Attend with the heads of the query, the key and the value. The last two hold their past."""
    query, key, value = heads
    scores = plus(add, attention_scores(node, add, query, key), bias)
    places = count_to(add, size_of(add, key, 2))
    if mask is not None:
        if (seen := _seen(add, mask, places, size_of(add, query, 0))) is None:
            return None
        penalty = np.float32(node.attributes.get_float("mask_filter_value", -10000))
        scores = add("Add", scores, add("Where", seen, _ZERO, penalty))
    if node.attributes.get_int("unidirectional", 0):
        length = size_of(add, query, 2)
        own = add("Add", count_to(add, length), add("Sub", size_of(add, key, 2), length))
        earlier = add("LessOrEqual", places, add("Unsqueeze", own, [1]))
        scores = add("Where", earlier, scores, np.float32(-np.inf))
    return join_heads(add, add("MatMul", add("Softmax", scores, axis=-1), value))


def _seen(add: Form, mask: ir.Value, places: ir.Value, batch: ir.Value) -> ir.Value | None:
    """Read a mask of keys, or a vector of each sample's end and then perhaps of its start."""
    rank = None if mask.shape is None else len(mask.shape)
    if rank in (2, 3):
        return add("Unsqueeze", add("Greater", mask, np.int32(0)), [1, 2] if rank == 2 else [1])
    if rank != 1:
        return None
    limits = as_integer(add, mask)
    limits = add("Concat", limits, add("Mul", limits, 0), axis=0)  # Starts are 0 unless given.
    ends, starts = (
        add("Unsqueeze", add("Slice", limits, first, last), [1, 2, 3])
        for first, last in (([0], batch), (batch, add("Add", batch, batch)))
    )
    return add("And", add("Less", places, ends), add("GreaterOrEqual", places, starts))


def self_attention(
    node: ir.Node,
    add: Form,
    projected: ir.Value,
    mask: ir.Value | None,
    past: ir.Value | None,
    bias: ir.Value | None = None,
) -> Sequence[ir.Value | None] | None:
    """Attend within one projection of all three. Return the result, and the state after it."""
    attributes = node.attributes
    if attributes.get_int("do_rotary", 0) or attributes.get_int("past_present_share_buffer", 0):
        return None
    if sizes := attributes.get_ints("qkv_hidden_sizes"):
        parts = add.several(3, "Split", projected, list(sizes), axis=-1)
    else:
        parts = add.several(3, "Split", projected, axis=-1, num_outputs=3)
    query, *state = (split_heads(add, part, attributes["num_heads"].as_int()) for part in parts)
    if past is not None:
        state = [add("Concat", add("Gather", past, i), new, axis=2) for i, new in enumerate(state)]
    present = add("Concat", *(add("Unsqueeze", each, [0]) for each in state), axis=0)
    return attend(node, add, (query, *state), mask, bias), present


def rotated(
    add: Form, x: ir.Value, cos: ir.Value, sin: ir.Value, half: int, interleaved: bool
) -> ir.Value:
    """Rotate `half` pairs at the start of the last of four axes. `cos` and `sin` have as many."""
    end = 2 * half
    if interleaved:
        a, b = (add("Slice", x, [start], [end], [3], [2]) for start in (0, 1))
    else:
        a, b = (add("Slice", x, [start], [start + half], [3]) for start in (0, half))
    first = add("Sub", add("Mul", a, cos), add("Mul", b, sin))
    second = add("Add", add("Mul", b, cos), add("Mul", a, sin))
    if interleaved:
        pairs = add("Concat", add("Unsqueeze", first, [4]), add("Unsqueeze", second, [4]), axis=4)
        turned = add("Reshape", pairs, [0, 0, 0, end])
    else:
        turned = add("Concat", first, second, axis=3)
    if x.shape is not None and x.shape[3] == end:
        return turned
    return add("Concat", turned, add("Slice", x, [end], size_of(add, x, 3), [3]), axis=3)
