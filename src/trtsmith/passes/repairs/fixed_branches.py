"""An If whose condition is proven the same over the whole range becomes the branch that it takes.

PyTorch exports `squeeze` as an If on an axis's size, with branches of different rank.
"""

import numpy as np
import onnx_ir as ir

from trtsmith.core.tensors import some_names
from trtsmith.graph.branches import settled_conditions
from trtsmith.graph.edit import Editor
from trtsmith.graph.passes import Context
from trtsmith.passes.repairs import repair


@repair(order=10)
def fixed_branches(model: ir.Model, context: Context) -> str | None:
    if not (settled := settled_conditions(model, context.profiles)):
        return None
    editor = Editor(model)
    for node, outcome in settled.items():
        node.replace_input_with(0, editor.constant(node, np.array(outcome)))
    names = some_names([node.name for node in settled])
    return f"Over the whole range, {names} takes one branch, so the other is gone."
