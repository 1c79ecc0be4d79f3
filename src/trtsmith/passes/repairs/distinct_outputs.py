"""An output that repeats a name gets the suffix `_output`, as TensorRT binds each name once."""

import onnx_ir as ir

from trtsmith.core.tensors import quoted
from trtsmith.graph.edit import Editor
from trtsmith.graph.passes import Context
from trtsmith.passes.repairs import repair


def _repeats_a_name(model: ir.Model) -> bool:
    names = [value.name for value in (*model.graph.inputs, *model.graph.outputs)]
    return len(set(names)) < len(names)


@repair(by_source=True, when=_repeats_a_name)
def distinct_outputs(model: ir.Model, _: Context) -> str:
    graph, editor, renamed = model.graph, Editor(model), []
    for index, value in enumerate(graph.outputs):
        if value.is_graph_input() or value in graph.outputs[:index]:
            copy = ir.val(name := editor.name(f"{value.name}_output"), value.dtype, value.shape)
            graph.append(ir.node("Identity", [value], outputs=[copy], name=editor.name(name)))
            graph.outputs[index] = copy
            renamed.append(name)
    return f"TensorRT binds each name once, so a repeated one became {quoted(renamed)}."
