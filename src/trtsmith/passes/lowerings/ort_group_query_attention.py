"""A decoder's causal attention, whose heads share keys and values, with its cache."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import fused, lowering
from trtsmith.passes.lowerings.operands import as_integer, count_to, number, operands, plus, size_of

_HARMLESS = {
    "do_rotary", "kv_num_heads", "local_window_size", "num_heads", "rotary_interleaved", "scale",
    "softcap",
}  # fmt: skip
_DEFAULTS = {"causal": (1,), "smooth_softmax": (0, -1), "qk_output": (0,)}


@lowering("com.microsoft::GroupQueryAttention")
def ort_group_query_attention(node: ir.Node, add: Form) -> Sequence[ir.Value] | None:
    *given, past_key, past_value, last, total, cos, sin, positions, bias = operands(node, 11)
    attributes = node.attributes
    others = (each for name, each in attributes.items() if name not in _HARMLESS)
    if any(node.inputs[11:]) or any(a.value not in _DEFAULTS.get(a.name, ()) for a in others):
        return None
    count, shared = attributes["num_heads"].as_int(), attributes["kv_num_heads"].as_int()
    if given[1] is None:
        packed = fused.split_heads(add, given[0], count + 2 * shared)
        query, key, value = add.several(3, "Split", packed, [count, shared, shared], axis=1)
    else:
        pairs = zip(given, (count, shared, shared), strict=True)
        query, key, value = (fused.split_heads(add, each, heads) for each, heads in pairs)
    length, total = size_of(add, query, 2), add("Reshape", as_integer(add, total), [1])
    ends = add("Reshape", add("Add", as_integer(add, last), 1), [-1, 1, 1, 1])
    starts = add("Where", add("Equal", length, total), 0, add("Sub", ends, length))
    own = add("Add", starts, add("Unsqueeze", count_to(add, length), [1]))  # (batch, 1, time, 1)
    if attributes.get_int("do_rotary", 0):
        if positions is not None or cos.shape is None or not isinstance(cos.shape[1], int):
            return None
        cosines, sines = (add("Gather", table, add("Squeeze", own, [3])) for table in (cos, sin))
        turn = cosines, sines, cos.shape[1], bool(attributes.get_int("rotary_interleaved", 0))
        query, key = (fused.rotated(add, each, *turn) for each in (query, key))
    places = count_to(add, add("Max", total, size_of(add, past_key, 2)) if past_key else total)
    key, value = (
        _cached(add, past, new, starts, places)
        for past, new in ((past_key, key), (past_value, value))
    )
    spread = np.arange(count) // (count // shared)
    scores = fused.attention_scores(node, add, query, add("Gather", key, spread, axis=1))
    if cap := number(node, "softcap", 0):
        scores = add("Mul", add("Tanh", add("Div", scores, cap)), cap)
    seen = add("And", add("LessOrEqual", places, own), add("Less", places, ends))
    if (window := attributes.get_int("local_window_size", -1)) >= 0:
        seen = add("And", seen, add("Greater", places, add("Sub", own, window)))
    scores = add("Where", seen, plus(add, scores, bias), np.float32(-np.inf))
    weights = add("Where", seen, add("Softmax", scores, axis=-1), np.float32(0))
    result = add("MatMul", weights, add("Gather", value, spread, axis=1))
    return fused.join_heads(add, result), key, value


def _cached(
    add: Form, past: ir.Value | None, new: ir.Value, starts: ir.Value, places: ir.Value
) -> ir.Value:
    """Put each sample's new entries behind its own past, and zeros behind them."""
    places = add("Unsqueeze", places, [1])
    behind, held = add("Sub", places, starts), size_of(add, past, 2) if past else [0]
    filled = add("Less", behind, size_of(add, new, 2))
    index = add("Where", add("Less", behind, 0), places, add("Add", behind, held))
    shape = add("Concat", add("Shape", new, end=2), [1], size_of(add, new, 3), axis=0)
    index = add("Expand", add("Where", filled, index, 0), shape)
    both = add("Concat", past, new, axis=2) if past else new
    return add("Where", filled, add("GatherElements", both, index, axis=2), np.float32(0))
