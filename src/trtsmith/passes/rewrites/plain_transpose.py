"""Swapping the last two axes by way of three axes, as PyTorch exports attention, is one Transpose.

The two reshapes make TensorRT-RTX copy the keys, twice.
"""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite


@rewrite(order=150, by_layer=False)
def plain_transpose(node: ir.Node, add: Form) -> ir.Value | None:
    swap = node.inputs[0].producer() if node.op_type == "Reshape" and node.inputs[0] else None
    if swap is None or swap.op_type != "Transpose" or swap.inputs[0] is None:
        return None
    flatten = swap.inputs[0].producer()
    if flatten is None or flatten.op_type != "Reshape" or flatten.inputs[0] is None:
        return None
    source = flatten.inputs[0]
    if source.shape is None or tuple(swap.attributes.get_ints("perm", ())) != (0, 2, 1):
        return None
    *leading, rows, columns = own = _axes(source)
    if len(own) < 3 or _axes(flatten.outputs[0])[1:] != [rows, columns]:
        return None
    restored = _axes(node.outputs[0])
    is_fixed = all(isinstance(size, int) and size for size in restored)
    if is_fixed and len(own) == 5 and len(restored) == 4 and restored[2:] == [columns, rows]:
        # The exporter has merged the first reshape with that of grouped heads.
        heads = add("Reshape", source, [*restored[:2], rows, columns])
        return add("Transpose", heads, perm=[0, 1, 3, 2])
    if len(restored) != len(own) or restored[-2:] != [columns, rows]:
        return None
    # The number of elements is the same, so one axis follows from the others.
    if sum(a != b for a, b in zip(leading, restored, strict=False)) > 1:
        return None
    return add("Transpose", source, perm=[*range(len(leading)), len(own) - 1, len(own) - 2])


def _axes(value: ir.Value) -> list[object]:
    """List the sizes or their names. One that has neither equals no other."""
    sizes = value.shape or (None, None)
    return [size if isinstance(size, int) else (size and size.value) or object() for size in sizes]
