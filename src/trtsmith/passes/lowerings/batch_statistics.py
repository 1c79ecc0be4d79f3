"""BatchNormalization in training mode uses the batch's own mean and variance."""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.graph.terms import is_typed, operands
from trtsmith.passes.lowerings import lowering


@lowering("BatchNormalization")
def batch_statistics(node: ir.Node, add: Form) -> list[ir.Value | None] | None:
    x, scale, bias, *running = operands(node, add.wide, 5)
    if not is_typed(node) or not node.attributes.get_int("training_mode"):
        return None
    later, kept = x.rank - 2, node.attributes.get_float("momentum", 0.9)
    mean = x.reduce("Mean", 0, *range(2, x.rank))
    centred = x - mean.trailing(later)
    variance = (centred * centred).reduce("Mean", 0, *range(2, x.rank))
    gain = scale / (variance + node.attributes.get_float("epsilon", 1e-5)).op("Sqrt")
    y = centred * gain.trailing(later) + bias.trailing(later)
    moved = (
        old * kept + new * (1 - kept) for old, new in zip(running, (mean, variance), strict=True)
    )
    add.notes.append("It is in training mode, so each result depends on the whole batch.")
    return [each.value for each in (y, *moved)]
