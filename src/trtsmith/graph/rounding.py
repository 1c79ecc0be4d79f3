"""Make ONNX Runtime's CPU provider round as a GPU does.

That provider computes FP16 graphs in FP32 and drops the casts between nodes, which hides overflow
and underflow; it has almost no BF16 kernels. Here each narrow node is spelled as an FP32 node
between explicit casts, so every tensor is truly rounded. Sums inside a node stay in FP32.
"""

import onnx_ir as ir
from onnx_ir.passes import common

from trtsmith.graph.edit import Editor
from trtsmith.graph.tidy import infer_types

NARROW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_TYPE_BOUND = {"Cast", "CastLike", "Constant", "Identity", "If", "Loop", "Scan"}


def with_true_rounding(source: ir.Model) -> ir.Model:
    model = source.clone()
    common.InlinePass()(model)
    common.NameFixPass()(model)
    infer_types(model)
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        narrow = [(i, v) for i, v in enumerate(node.inputs) if v is not None and v.dtype in NARROW]
        if not narrow or node.op_type in _TYPE_BOUND or node.domain or "Sequence" in node.op_type:
            continue
        for index, value in narrow:
            node.replace_input_with(index, editor.cast_before(node, value, ir.DataType.FLOAT))
        for value in node.outputs:
            if value.dtype in NARROW and value.name:
                editor.produce_as(value, ir.DataType.FLOAT)
    return model
