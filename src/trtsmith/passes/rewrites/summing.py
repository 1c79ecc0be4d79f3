"""What the rules share that write attention, or a matrix product, in another way."""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.graph.rounding import NARROW
from trtsmith.passes.rewrites.activations import is_a
from trtsmith.passes.rewrites.convolution import fixed_sizes

SUMMED = (*NARROW, ir.DataType.FLOAT)


def in_fp32(add: Form, value: ir.Value) -> ir.Value:
    wide = ir.DataType.FLOAT
    return value if value.dtype == wide else add("Cast", value, to=int(wide))


def shaped_like(add: Form, sums: ir.Value, product: ir.Node) -> ir.Value:
    """Give the sums the type and the fixed shape of the product's result."""
    result = product.outputs[0]
    assert result.dtype is not None and result.shape is not None
    return add("Reshape", add("Cast", sums, to=int(result.dtype)), list(result.shape))


def before_transpose(value: ir.Value | None) -> ir.Value | None:
    """Return the tensor whose last two axes were swapped to give this one, if there is any."""
    node = value.producer() if value else None
    if not (value and value.shape and node and node.op_type == "Transpose"):
        return None
    axes = list(range(len(value.shape)))
    order = node.attributes.get_ints("perm", axes[::-1])
    return node.inputs[0] if list(order) == [*axes[:-2], *axes[:-3:-1]] else None


def before_repeating(heads: ir.Value) -> ir.Value | None:
    """Return the keys or values whose heads were each repeated for a group, if they were."""
    chain = [heads]
    for op in ("Reshape", "Expand", "Unsqueeze"):
        if not is_a(node := chain[-1].producer(), op):
            return None
        chain.append(node.inputs[0])
    sizes = [fixed_sizes(each) or () for each in chain]
    if len(sizes[1]) != 4:
        return None
    groups, count, *rest = sizes[1]
    leading = [groups * count], [groups, count], [groups, 1], [groups]
    return chain[-1] if sizes == [(*each, *rest) for each in leading] else None


def uncast(value: ir.Value) -> ir.Value:
    """Pass over casts between floats, as the sums are in FP32."""
    node = value.producer()
    if node and node.op_type == "Cast" and (given := node.inputs[0]) and given.dtype in SUMMED:
        return uncast(given) if value.dtype in SUMMED else value
    return value
