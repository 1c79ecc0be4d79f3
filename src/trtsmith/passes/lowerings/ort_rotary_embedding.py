"""Rotary positions from tables. The inputs' order differs from that of ONNX's operator."""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import fused, lowering
from trtsmith.passes.lowerings.operands import count_to, operands, size_of


@lowering("com.microsoft::RotaryEmbedding")
def ort_rotary_embedding(node: ir.Node, add: Form) -> ir.Value | None:
    x, positions, *tables = operands(node, 4)
    if any(each.shape is None for each in (x, positions, *tables)):
        return None
    width, stated = tables[0].shape[1], node.attributes.get_int("rotary_embedding_dim", 0)
    if not isinstance(width, int) or node.attributes.get_int("is_packed_batching"):
        return None
    half, flat = stated // 2 or width, len(x.shape) == 3
    if flat:
        shape = (
            [0, 0, node.attributes["num_heads"].as_int(), -1] if stated else [0, 0, -1, 2 * half]
        )
        x = add("Reshape", x, shape)
    if len(positions.shape) < 2:  # It is the first position.
        steps = count_to(add, size_of(add, x, 1 if flat else 2))
        positions = add("Unsqueeze", add("Add", steps, positions), [0])
    positions = add("Unsqueeze", positions, [2 if flat else 1])
    cos, sin = (add("Slice", add("Gather", each, positions), [0], [half], [3]) for each in tables)
    result = fused.rotated(add, x, cos, sin, half, bool(node.attributes.get_int("interleaved", 0)))
    return add("Reshape", result, [0, 0, -1]) if flat else result
