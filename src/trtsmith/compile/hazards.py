"""Refuses what the builder would take, and get wrong. Only running the graph shows these."""

import numpy as np
import onnx_ir as ir

from trtsmith.errors import BuildError, InputError
from trtsmith.graph import loops
from trtsmith.graph.describe import constant
from trtsmith.graph.edit import Editor
from trtsmith.graph.tidy import infer_types
from trtsmith.runtime.onnxruntime.probe import cut_at, tensor_shapes
from trtsmith.runtime.onnxruntime.runner import OnnxRunner
from trtsmith.verification.reference import Reference


def check_loops(model: ir.Model, reference: Reference) -> None:
    """Require a loop that only counts to reach its trip limit in every case."""
    for node in model.graph:
        if (results := loops.collected(node)) and loops.only_counts(node, model):
            probe, editor = model.clone(), Editor(model)
            loop = next(each for each in probe.graph if each.name == node.name)
            names = [str(editor.before(loop, "Identity", loop.inputs[0]).name), str(results.name)]
            infer_types(probe)
            runner = OnnxRunner(cut_at(probe, names), literal=True)
            for outputs in (runner(case.inputs) for case in reference.cases):
                if outputs[names[0]].item() != len(outputs[names[1]]):
                    raise BuildError(f"Node {node.name!r} (Loop): {loops.FAULT} {loops.ADVICE}")


def check_reflections(model: ir.Model, reference: Reference) -> None:
    """Refuse a mirror that gives more than its axis holds. Runtimes differ on that."""
    pads = {node: widths for node in model.graph if (widths := _reflected(node))}
    for case in (case for case in reference.cases if pads and case.label == "min"):
        shapes = tensor_shapes(model, case.inputs)
        for node, widths in pads.items():
            shape = shapes[str(node.inputs[0].name)]  # type: ignore[union-attr]
            axes = constant(node.inputs[3]) if len(node.inputs) > 3 else None
            for axis, width in zip(
                range(len(shape)) if axes is None else axes, widths, strict=True
            ):
                if 0 < shape[axis] <= width:
                    raise InputError(
                        f"At the range's minimum, node {node.name!r} reflects {width} values of "
                        f"an axis that has {shape[axis]}. Raise the minimum above the padding."
                    )


def _reflected(node: ir.Node) -> list[int]:
    """Return, for each padded axis, the wider of its two margins."""
    if node.op_type != "Pad" or node.attributes.get_string("mode") != "reflect":
        return []
    sizes = constant(node.inputs[1]) if len(node.inputs) > 1 else node.attributes.get_ints("pads")
    return [] if sizes is None else np.reshape(sizes, (2, -1)).max(0).tolist()
