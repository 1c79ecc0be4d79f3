"""Attention of a query, a key and a value that are already projected."""

from collections.abc import Sequence

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import fused, lowering
from trtsmith.passes.lowerings.operands import operands, size_of


@lowering("com.microsoft::MultiHeadAttention")
def ort_multi_head_attention(node: ir.Node, add: Form) -> Sequence[ir.Value | None] | None:
    *given, bias, mask, attention_bias, past_key, past_value = operands(node, 8)
    if any(node.inputs[8:]) or any(each and each.shape is None for each in given):
        return None
    count, whole = node.attributes["num_heads"].as_int(), [each for each in given if each]
    if len(whole) < 3:  # The last is packed, as (batch, time, heads, 2 or 3, size).
        packed = whole.pop()
        parts = (add("Gather", packed, index, axis=3) for index in range(3 - len(whole)))
        whole += [add("Reshape", part, [0, 0, -1]) for part in parts]
    heads, start = [], add("Identity", [0])
    for each in whole:
        if each.shape is not None and len(each.shape) == 4:  # Its bias is in it already.
            heads.append(each)
            continue
        if bias is not None:
            end = add("Add", start, size_of(add, each, 2))
            each, start = add("Add", each, add("Slice", bias, start, end)), end
        heads.append(fused.split_heads(add, each, count))
    if past_key is not None:
        pairs = zip((past_key, past_value), heads[1:], strict=True)
        heads[1:] = (add("Concat", past, new, axis=2) for past, new in pairs)
    return fused.attend(node, add, heads, mask, attention_bias), *heads[1:]
