"""A convolution whose result is only cut along its channels becomes one for each part.

Res2Net, MixNet and gated layers have such cuts. TensorRT-RTX copies each part.
"""

import itertools

import onnx_ir as ir

from trtsmith.graph.describe import constant, sizes_of
from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import activation_steps, is_a, repeated
from trtsmith.passes.rewrites.convolution import any_convolution

_MOST_PARTS = 4


@rewrite(order=17, by_layer=False)
def split_filters(node: ir.Node, add: Form) -> bool:
    if (conv := any_convolution(node)) is None or conv.groups > 1:
        return False
    steps = activation_steps(node.outputs[0])
    whole = (steps or [node])[-1].outputs[0]
    cuts = [_parts(each, len(conv.weight), conv.weight.ndim) for each in whole.consumers()]
    if whole.is_graph_output() or not (cuts and all(cuts)):
        return False
    taken = [index for parts in cuts for part in parts for index in part]
    if len(taken) > len(set(taken)) or sum(map(len, cuts)) > _MOST_PARTS:
        return False
    if any(each.graph is not node.graph for each in whole.consumers()):
        return False
    is_joined = any(is_a(each, "Concat") for cut in whole.consumers() for each in cut.successors())
    if is_joined and any(each.op_type != "Relu" for each in steps):
        return False  # No other activation stays in a kernel that writes into a concatenation.
    for cut, parts in zip(whole.consumers(), cuts, strict=True):
        at, results = add.at(cut), []
        for part in parts:
            arrays = (each[part] for each in (conv.weight, *conv.tiled_bias(1)))
            result = at("Conv", conv.data, *arrays, **conv.window)
            results.append(repeated(at, steps, {node.outputs[0]: result}) if steps else result)
        at.replace(results)
    return True


def _parts(cut: ir.Node, channels: int, rank: int) -> list[range]:
    """List the channels in each of its results, if it only picks some."""
    settings = [constant(each) for each in cut.inputs[1:]]
    if cut.domain or any(each is None for each in settings):
        return []
    if cut.op_type == "Split" and cut.attributes.get_int("axis", 0) % rank == 1:
        sizes = [size for each in cut.outputs for size in sizes_of(each)[1:2]]
        if len(sizes) != len(cut.outputs) or not all(isinstance(n, int) and n for n in sizes):
            return []
        return [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]
    if cut.op_type == "Slice":
        match [each.tolist() for each in settings if each is not None]:
            case [[start], [end], [axis]] | [[start], [end], [axis], [1]] if axis % rank == 1:
                return [part] if (part := range(channels)[start:end]) else []
    return []
