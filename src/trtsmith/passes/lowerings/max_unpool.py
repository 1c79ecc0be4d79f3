"""MaxUnpool scatters into zeros."""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.graph.terms import is_typed, joined, operands
from trtsmith.passes.lowerings import lowering


@lowering("MaxUnpool")
def max_unpool(node: ir.Node, add: Form) -> ir.Value | None:
    x, indices, shape = operands(node, add, 3)
    if not is_typed(node):
        return None
    kernel = node.attributes.get_ints("kernel_shape", ())
    strides = node.attributes.get_ints("strides", [1] * len(kernel))
    pads = node.attributes.get_ints("pads", [0] * 2 * len(kernel))
    if shape is None:
        sizes = [
            (x.size(2 + axis) - 1) * strides[axis] + size - pads[axis] - pads[len(kernel) + axis]
            for axis, size in enumerate(kernel)
        ]
        shape = joined(add, [x.sizes(0, 2), *sizes])
    if any(size > stride for size, stride in zip(kernel, strides, strict=True)):
        add.notes.append(
            "Its windows overlap. Where two name one place with different values, either may stay."
        )
    zeros = x.like(0).op("Expand", shape.op("ReduceProd"))
    flat = zeros.op("ScatterElements", indices.op("Reshape", [-1]), x.op("Reshape", [-1]))
    return flat.reshape(shape).value
