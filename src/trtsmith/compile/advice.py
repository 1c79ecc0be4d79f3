"""What to do about a node that TensorRT cannot take. Only steps that can be followed are named."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from trtsmith.core import commands
from trtsmith.graph.describe import ancestry, bodies, constant, data_behind, is_collection
from trtsmith.graph.names import MARK
from trtsmith.runtime.tensorrt.messages import NEEDS_CONSTANT, WRONG_TYPE, advice_for

REPLACE = "Replace it in the model."
PLUGIN = "Load its library with --plugin."
_MOST_FROZEN = 16  # The elements that one would write out for --values.
_USUAL = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL


def advice_on(message: str, node: ir.Node, model: ir.Model) -> str:
    """Answer the parser's message with what this node's operands allow."""
    if re.search(NEEDS_CONSTANT, message, re.I):
        return make_constant(node, model)
    if re.search(WRONG_TYPE, message, re.I):
        types = (value.dtype for value in node.inputs if value and value.dtype)
        if odd := next((dtype for dtype in types if dtype not in _USUAL), None):
            usual = "float32" if odd.is_floating_point() else "int32"
            return f"Cast its {odd.name.lower()} operands to {usual} in the model."
    has_range = not all(v.shape is not None and v.shape.is_static() for v in model.graph.inputs)
    return advice_for(message, has_range) or REPLACE


def make_constant(node: ir.Node, model: ir.Model) -> str:
    settings = [value for value in node.inputs[1:] if value and constant(value) is None]
    inputs = [v for v in model.graph.inputs if any(v in data_behind(each) for each in settings)]
    if settings and not inputs:
        return "It needs a constant where the graph has a size. Give each axis one size."
    shapes = [value.shape for value in inputs]
    if inputs and all(
        s is not None and s.is_static() and math.prod(s.numpy()) <= _MOST_FROZEN for s in shapes
    ):
        flags = " ".join(f"--values {commands.quote(str(value.name))}=..." for value in inputs)
        return f"It needs a constant. Freeze what feeds it: {flags}"
    return REPLACE


@dataclass(frozen=True)
class WaysRound:
    """The options that get past a node, as far as the user's own model offers them."""

    exported: ir.Model  # Tidy, and before any repair.
    file: ir.Model | None  # The source, if it is an ONNX file.

    def of(self, name: str, advice: str, blocked: Collection[str]) -> Iterator[str]:
        """Yield sentences for the node of this name, among all that are `blocked`."""
        owners = {each.partition(MARK)[0] for each in blocked}
        nodes = {str(node.name): node for node in self.exported.graph.all_nodes()}
        if (node := nodes.get(name.partition(MARK)[0])) is None:
            return
        on_top = node.graph is self.exported.graph
        if (node.domain or advice in (REPLACE, PLUGIN)) and not bodies(node):
            operator = f"{node.domain}::{node.op_type}" if node.domain else node.op_type
            function = "FILE.py:FUNCTION" if on_top else "FILE.onnx"
            yield f"Or give an equivalent, with --operator {commands.quote(operator)}={function}."
        if on_top and (cuts := self._cuts(node, owners)):
            yield "To stop before it: " + " ".join(f"--cut-at {commands.quote(n)}" for n in cuts)

    def _cuts(self, node: ir.Node, blocked: Collection[str]) -> list[str]:
        """Name its operands that the file has, that hold data, and that TensorRT can compute."""
        named = {v.name for each in (self.file.graph if self.file else ()) for v in each.outputs}
        cuts = []
        for value in filter(None, dict.fromkeys(node.inputs)):
            if (
                value.name in named
                and MARK not in str(value.name)
                and value.dtype
                and not is_collection(value)
            ):
                makers = [maker for each in ancestry(value) if (maker := each.producer())]
                makers += [
                    n for maker in makers for body in bodies(maker) for n in body.all_nodes()
                ]
                if data_behind(value) and not any(n.name in blocked for n in makers):
                    cuts.append(str(value.name))
        return cuts
