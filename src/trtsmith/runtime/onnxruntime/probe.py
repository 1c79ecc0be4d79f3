"""Looking inside a graph: the values and shapes of its inner tensors."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from trtsmith.core.arrays import Arrays
from trtsmith.core.shapes import Shapes
from trtsmith.graph.edit import Editor
from trtsmith.graph.tidy import with_outputs
from trtsmith.runtime.onnxruntime.runner import OnnxRunner

WINDOW_ELEMENTS = 64 << 20


def inner_tensors(model: ir.Model) -> dict[str, ir.Value]:
    """Return the main graph's computed tensors of known type, in the order of their nodes."""
    return {
        value.name: value
        for node in model.graph
        for value in node.outputs
        if value.name and isinstance(value.type, ir.TensorType) and value.dtype in _READABLE
    }


_READABLE = {
    ir.DataType[name]
    for name in ("FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE", "BOOL", "INT32", "INT64", "UINT8")
}


def cut_at(source: ir.Model, names: Iterable[str]) -> ir.Model:
    """Return the part of the graph that computes these tensors, with them as its outputs."""
    model = source.clone()
    made = (value for node in model.graph for value in node.outputs)
    tensors = {str(value.name): value for value in (*made, *model.graph.inputs)}
    with_outputs(model, [tensors[name] for name in names])
    if bfloats := {v.name for v in model.graph.outputs if v.dtype == ir.DataType.BFLOAT16}:
        Editor(model).bind_as(model.graph, bfloats, ir.DataType.FLOAT)  # NumPy cannot take them.
    return model


def tensor_shapes(source: ir.Model, inputs: Arrays) -> Shapes:
    """Find the real shape of each inner tensor, input and weight, from one run."""
    model = source.clone()
    probes = {}
    for name, value in inner_tensors(model).items():
        probes[name] = ir.val(f"{name}/probed shape", ir.DataType.INT64, [None])
        model.graph.append(ir.node("Shape", [value], outputs=[probes[name]]))
    shapes = {name: array.shape for name, array in inputs.items()}
    for name, weight in source.graph.initializers.items():
        shapes[name] = () if weight.const_value is None else tuple(weight.const_value.shape.numpy())
    if probes:
        found = OnnxRunner(with_outputs(model, list(probes.values())), literal=True)(inputs)
        shapes |= {name: tuple(found[str(p.name)].tolist()) for name, p in probes.items()}
    return shapes


def tensor_peaks(source: ir.Model, inputs: Arrays) -> dict[str, float]:
    """Return the largest finite magnitude in each FP32 tensor, from one run that keeps none."""
    model, names, peaks = source.clone(), list[str](), list[ir.Value]()
    editor, zero, infinity = Editor(model), np.float32(0), np.float32(np.inf)
    model.graph.append(
        end := ir.node("Identity", [model.graph.outputs[0]], name=editor.name("end"))
    )
    for node, following in itertools.pairwise(list(model.graph)):
        for value in (*(model.graph.inputs if not names else ()), *node.outputs):
            if value.dtype == ir.DataType.FLOAT and isinstance(value.type, ir.TensorType):
                add = functools.partial(editor.before, following)
                sizes = add("Abs", value)
                if model.opset_imports.get("", 0) >= 9:
                    sizes = add("Where", add("Less", sizes, infinity), sizes, zero)
                peaks.append(add("ReduceMax", sizes, keepdims=0))
                peaks[-1].dtype = ir.DataType.FLOAT
                names.append(str(value.name))
    model.graph.remove(end, safe=True)
    found = OnnxRunner(with_outputs(model, peaks), literal=True)(inputs) if peaks else {}
    return {name: max(float(peak), 0) for name, peak in zip(names, found.values(), strict=True)}


def stream_tensors(
    model: ir.Model, names: Sequence[str], inputs: Arrays, shapes: Shapes
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each in turn. The graph is run once for each window of them, to bound memory."""
    start = 0
    while start < len(names):
        sizes = np.cumsum([np.prod(shapes[name]) for name in names[start:]])
        stop = start + max(1, int(np.searchsorted(sizes, WINDOW_ELEMENTS)))
        yield from OnnxRunner(cut_at(model, names[start:stop]), literal=True)(inputs).items()
        start = stop
