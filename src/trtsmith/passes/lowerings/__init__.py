"""Operators that TensorRT lacks, written in ones that it has.

Each file holds one rule, or what several share. A rule sees only a node that TensorRT refuses, in
a tidy graph. `applying.py` calls them.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from trtsmith.graph.describe import data_behind
from trtsmith.graph.form import Form
from trtsmith.graph.passes import NodePass, NodeRule, name_of, operator_of, passes_in

OPSET = 18


@dataclass(frozen=True, kw_only=True)
class Lowering(NodePass):
    phase = "lowering"
    operators: tuple[str, ...]  # Such as "acme::Shift". With none, it is tried on any.
    opset: int = OPSET  # The least that it needs.
    settings: tuple[int, ...] = ()  # The places of the inputs that must not depend on the data.

    def takes(self, add: Form) -> bool:
        suits = not self.operators or operator_of(add.node) in self.operators
        return suits and add.opset >= self.opset and not self.lacks_settings(add.node)

    def lacks_settings(self, node: ir.Node) -> bool:
        return any(v and data_behind(v) for at, v in enumerate(node.inputs) if at in self.settings)

    def _replace(self, add: Form, result: ir.Value | Sequence[ir.Value | None]) -> bool:
        return add.replace(result)


def lowering(*operators: str, **traits: Any) -> Callable[[NodeRule], Lowering]:
    return lambda rule: Lowering(name=name_of(rule), rule=rule, operators=operators, **traits)


@functools.cache
def lowerings() -> dict[str, Lowering]:
    return passes_in(__name__, Lowering)


def lowerings_for(node: ir.Node) -> list[Lowering]:
    """List those that name the node's operator."""
    return [each for each in lowerings().values() if operator_of(node) in each.operators]
