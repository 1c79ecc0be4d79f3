"""Between two convolutions, the channels are filled up to a multiple of 8 with unused ones.

TensorRT-RTX reads other numbers with kernels that are up to ten times slower. Pruned networks have
them throughout.
"""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.edit import Editor
from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.convolution import Convolution, any_convolution

_MULTIPLE = 8
_ACTIVATIONS = ("Clip", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid")


@rewrite(order=20, by_layer=False)
def aligned_channels(node: ir.Node, add: Form) -> bool:
    conv = any_convolution(node)
    if conv is None or conv.groups > 1 or not (spare := -conv.weight.shape[1] % _MULTIPLE):
        return False
    between = _activation(conv.data)
    source = between[0].inputs[0] if between else conv.data
    maker = source.producer() if source else None
    if source is None or maker is None or (first := any_convolution(maker)) is None:
        return False
    values = [source, *(each.outputs[0] for each in between)]
    readers = {reader for value in values for reader in value.consumers()}
    if first.groups > 1 or readers - {node, *between} or any(v.is_graph_output() for v in values):
        return False
    _widen(add.editor, maker, first, 0, spare)  # In place, so that both keep their names and forms.
    _widen(add.editor, node, conv, 1, spare)
    for value in values:
        if value.shape is not None:
            value.shape = ir.Shape([value.shape[0], conv.weight.shape[1] + spare, *value.shape[2:]])
    return True


def _activation(value: ir.Value) -> list[ir.Node]:
    """List the nodes of the activation that gives this value, from the first."""
    if (node := value.producer()) is None or node.domain:
        return []
    if node.op_type == "Mul" and node.inputs[1] and (gate := _activation(node.inputs[1])):
        return [*gate, node] if gate[0].inputs[0] is node.inputs[0] else []
    return [node] if node.op_type in _ACTIVATIONS else []


def _widen(editor: Editor, node: ir.Node, conv: Convolution, axis: int, spare: int) -> None:
    """Give the weights zeros at the end of this axis."""
    zeros = [(0, spare if index == axis else 0) for index in range(conv.weight.ndim)]
    arrays = np.pad(conv.weight, zeros), *(np.pad(each, zeros[0]) for each in conv.tiled_bias(1))
    for index, array in enumerate(arrays, 1):
        node.replace_input_with(index, editor.constant(node, array))
