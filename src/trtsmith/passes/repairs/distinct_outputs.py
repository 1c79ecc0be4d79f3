"""An output that repeats a name gets the suffix `_output`, as TensorRT binds each name once."""

import onnx_ir as ir

from trtsmith.core.tensors import quoted
from trtsmith.formats.records import Repair
from trtsmith.graph.edit import Editor


def with_distinct_outputs(source: ir.Model) -> tuple[ir.Model, list[Repair]]:
    names = [value.name for value in (*source.graph.inputs, *source.graph.outputs)]
    if len(set(names)) == len(names):
        return source, []
    model, renamed = source.clone(), []
    graph, editor = model.graph, Editor(model)
    for index, value in enumerate(graph.outputs):
        if value.is_graph_input() or value in graph.outputs[:index]:
            copy = ir.val(name := editor.name(f"{value.name}_output"), value.dtype, value.shape)
            graph.append(ir.node("Identity", [value], outputs=[copy], name=editor.name(name)))
            graph.outputs[index] = copy
            renamed.append(name)
    words = f"TensorRT binds each name once, so a repeated one became {quoted(renamed)}."
    return model, [Repair("distinct-outputs", words)]
