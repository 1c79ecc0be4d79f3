"""`x[mask] = f(x[mask])` as a Where, which needs no size that depends on the data."""

import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form
from trtsmith.passes.lowerings.operands import operands
from trtsmith.passes.lowerings.padding.computing import ELEMENTWISE


def as_where(scatter: ir.Node, add: Form) -> ir.Value | None:
    if (
        scatter.op_type != "ScatterND"
        or scatter.attributes.get_string("reduction", "none") != "none"
    ):
        return None
    data, indices, updates = operands(scatter, 3)
    mask = _mask_of(indices)
    if mask is None or data.dtype == ir.DataType.BOOL or not _alike(mask, data):
        return None
    # There is one update for each index, so what only gives them that length changes nothing.
    while (node := updates.producer()) and _sets_length(node):
        updates = node.inputs[0]
    dense: dict[ir.Value, ir.Value | None] = {}

    def everywhere(value: ir.Value) -> ir.Value | None:
        """Compute for every element what the value holds for the marked ones."""
        node, shape = value.producer(), value.shape
        if value in dense:
            return dense[value]
        if shape is not None and list(shape) in ([], [1]):
            return value
        if node is None or node.domain:
            return None
        given = operands(node, len(node.inputs))
        if node.op_type == "GatherND" and not node.attributes.get_int("batch_dims", 0):
            return given[0] if _mask_of(given[1]) is mask and _alike(mask, given[0]) else None
        may_trap = node.op_type in ("Div", "Mod") and not (
            value.dtype and value.dtype.is_floating_point()
        )
        if node.op_type not in ELEMENTWISE or may_trap:
            return None
        found = [each and everywhere(each) for each in given]
        whole = all(new or not old for new, old in zip(found, given, strict=True))
        dense[value] = add(node.op_type, *found, **node.attributes) if whole else None
        return dense[value]

    return (result := everywhere(updates)) and add("Where", mask, result, data)


def _mask_of(indices: ir.Value) -> ir.Value | None:
    turn = indices.producer()
    if (
        not turn
        or turn.op_type != "Transpose"
        or list(turn.attributes.get_ints("perm", [1, 0])) != [1, 0]
    ):
        return None
    finder = operands(turn, 1)[0].producer()
    mask = finder.inputs[0] if finder and finder.op_type == "NonZero" else None
    while (
        mask
        and (node := mask.producer())
        and node.op_type == "Expand"
        and _alike(mask, node.inputs[0])
    ):
        mask = node.inputs[0]
    return mask if mask and mask.dtype == ir.DataType.BOOL else None


def _alike(a: ir.Value, b: ir.Value) -> bool:
    return a.shape is not None and not a.shape.has_unknown_dim() and a.shape == b.shape


def _sets_length(node: ir.Node) -> bool:
    if node.op_type != "Slice":
        return node.op_type in ("Expand", "Reshape")
    _, starts, _, _, steps = operands(node, 5)
    return all(
        value is None or ((array := constant(value)) is not None and (array == usual).all())
        for value, usual in ((starts, 0), (steps, 1))
    )
