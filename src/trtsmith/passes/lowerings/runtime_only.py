"""The operators that only ONNX Runtime defines."""

import onnx_ir as ir

from trtsmith.core.tensors import some_names
from trtsmith.formats.records import Repair
from trtsmith.graph.passes import Context, operator_of
from trtsmith.graph.tidy import tidy
from trtsmith.passes.lowerings import lowerings_for
from trtsmith.passes.lowerings.applying import lower

_WITHOUT_CPU_KERNEL = {
    f"com.microsoft::{name}"
    for name in [
        "BiasAdd",
        "BiasSplitGelu",
        "GemmFastGelu",
        "GroupNorm",
        "NhwcConv",
        "SkipGroupNorm",
    ]
}


def is_onnx_runtimes(node: ir.Node) -> bool:
    """Tell whether it is one of those that have a rule."""
    own = node.domain == "com.microsoft" or node.op_type == "SimplifiedLayerNormalization"
    return own and bool(lowerings_for(node))


def runnable_on_the_cpu(source: ir.Model) -> tuple[ir.Model, list[Repair]]:
    """Lower those that ONNX Runtime has only for GPUs, as no reference could be had otherwise."""
    if all(operator_of(node) not in _WITHOUT_CPU_KERNEL for node in source.graph.all_nodes()):
        return source, []
    model = tidy(source)
    nodes = [node for node in model.graph.all_nodes() if operator_of(node) in _WITHOUT_CPU_KERNEL]
    done = (edit := lower(model, Context({str(node.name) for node in nodes}))).changes
    words = (
        f"ONNX Runtime runs {some_names(each.operator for each in done)} only on a GPU, so "
        f"{some_names(each.node for each in done)} is written in other operators, for the "
        "reference too."
    )
    return edit.model, [Repair("lowering", words)] if done else []
