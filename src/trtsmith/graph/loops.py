"""Loops that collect results. TensorRT sizes those by the trip limit, even after an early stop."""

import onnx_ir as ir

from trtsmith.graph.describe import ancestry, constant

FAULT = "It collects results until a condition stops it, and TensorRT would pad them."
ADVICE = "Give the loop a fixed count, or run it outside."


def collected(loop: ir.Node) -> ir.Value | None:
    """Return the first collected result, if the node is a Loop that a condition can stop."""
    carried = len(loop.inputs) - 2
    if loop.op_type != "Loop" or loop.inputs[1] is None or len(loop.outputs) <= carried:
        return None
    makers = (value.producer() for value in ancestry(_condition(loop)))
    stops = any(node and node.op_type != "Identity" for node in makers)
    return loop.outputs[carried] if stops else None


def only_counts(loop: ir.Node, model: ir.Model) -> bool:
    """Tell whether a run can show that it reaches its limit, as Keras's recurrences do."""
    body = loop.attributes["body"].as_graph()
    steps = {value.producer() for value in ancestry(_condition(loop))}.intersection(body)
    taken = (value for node in steps if node for value in node.inputs if value is not None)
    given = (value for value in taken if value.producer() not in steps and constant(value) is None)
    on_data = any(value.dtype and value.dtype.is_floating_point() for value in given)
    return loop.graph is model.graph and loop.inputs[0] is not None and not on_data


def _condition(loop: ir.Node) -> ir.Value:
    return loop.attributes["body"].as_graph().outputs[0]
