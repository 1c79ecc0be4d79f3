"""The repairs that a graph needs, each run before and after; and what no repair can mend."""

import logging

import numpy as np
import onnx_ir as ir

from trtsmith.errors import BuildError, InputError
from trtsmith.graph import loops
from trtsmith.graph.describe import constant
from trtsmith.graph.edit import Editor
from trtsmith.graph.tidy import infer_types
from trtsmith.onnx_runtime.probe import cut_at, tensor_shapes
from trtsmith.onnx_runtime.runner import OnnxRunner
from trtsmith.repairs import Repair, repairs
from trtsmith.verification.reference import Suite

log = logging.getLogger(__name__)

_ROUNDING = 1e-4


def repair_checked(model: ir.Model, suite: Suite, runnable: bool) -> tuple[ir.Model, list[Repair]]:
    """If the graph is not `runnable` here, the engine's own check is the only one."""
    done = []
    for repair, after in repairs(model, suite.profiles):
        if runnable:
            log.info("Checking the repair %s", repair.name)
            before = suite.check(OnnxRunner(model, literal=True), 0).error
            found = suite.check(OnnxRunner(after, literal=True), max(2 * before, _ROUNDING))
            if not found.passed:
                raise BuildError(
                    f"The model needs a repair that changes its results. {repair.description} "
                    f"{found.first_miss()} Make that change in the model itself."
                )
        model = after
        done.append(repair)
    return model, done


def check_loops(model: ir.Model, suite: Suite) -> None:
    """One that only counts must reach its trip limit in every case."""
    for node in model.graph:
        if (results := loops.collected(node)) and loops.only_counts(node, model):
            probe, editor = model.clone(), Editor(model)
            loop = next(each for each in probe.graph if each.name == node.name)
            names = [str(editor.before(loop, "Identity", loop.inputs[0]).name), str(results.name)]
            infer_types(probe)
            runner = OnnxRunner(cut_at(probe, names), literal=True)
            for outputs in (runner(case.inputs) for case in suite.cases):
                if outputs[names[0]].item() != len(outputs[names[1]]):
                    raise BuildError(f"Node {node.name!r} (Loop): {loops.FAULT} {loops.ADVICE}")


def check_reflections(model: ir.Model, suite: Suite) -> None:
    """A mirror cannot give more than the axis holds. Runtimes differ in what they do then."""
    pads = {node: widths for node in model.graph if (widths := _reflected(node))}
    for case in (case for case in suite.cases if pads and case.label == "min"):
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
    """For each padded axis, the wider of its two margins."""
    if node.op_type != "Pad" or node.attributes.get_string("mode") != "reflect":
        return []
    sizes = constant(node.inputs[1]) if len(node.inputs) > 1 else node.attributes.get_ints("pads")
    return [] if sizes is None else np.reshape(sizes, (2, -1)).max(0).tolist()
