"""Equivalent graphs that TensorRT runs faster. Each file holds one, for any float type."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from trtsmith.errors import InputError
from trtsmith.graph.edit import Editor
from trtsmith.graph.form import Form
from trtsmith.graph.names import MARK
from trtsmith.graph.passes import NodePass, NodeRule, name_of, passes_in
from trtsmith.graph.sizes import state_sizes
from trtsmith.graph.tidy import raise_opset

Places = Mapping[str, Collection[str] | None]  # By rewrite, its nodes. None is for any.

AS_IT_IS = ""  # What a node is timed with, in place of a rewrite.


@dataclass(frozen=True, kw_only=True)
class Rewrite(NodePass):
    phase = "rewrite"
    opset: int = 13  # The oldest that it writes.
    timed_only: bool = False  # It wins on some layers and loses on others.
    by_layer: bool = True  # Its gain shows in a small engine of the one layer.
    targets: tuple[str, ...] | None = None  # It is a default only on these GPUs.
    approximates: bool = False  # Its graph is not equivalent.
    hides_products: bool = False  # In convolutions, whose sums cost far more in FP32.

    def takes(self, add: Form) -> bool:
        return add.opset >= self.opset and super().takes(add)


def rewrite(**traits: Any) -> Callable[[NodeRule], Rewrite]:
    return lambda rule: Rewrite(name=name_of(rule), rule=rule, **traits)


@functools.cache
def rewrites() -> dict[str, Rewrite]:
    return passes_in(__name__, Rewrite)


def default_rewrites(target: str | None) -> dict[str, None]:
    """Choose for a GPU such as "sm90"."""
    return dict.fromkeys(
        name
        for name, each in rewrites().items()
        if not each.timed_only and target in (each.targets or [target])
    )


def apply_rewrites(
    source: ir.Model, places: Places, timed: Mapping[str, str] | None = None
) -> tuple[ir.Model, dict[str, list[str]]]:
    """Return a rewritten copy, and the nodes that each rewrite replaced.

    Given those as `places`, it repeats the result. Of the rewrites that work by layer, a node in
    `timed` gets only the one that is named there.
    """
    model, timed, changed = _copy_to_rewrite(source), timed or {}, dict[str, list[str]]()
    editor = Editor(model)
    state_sizes(model)

    def wants(each: Rewrite, node: str) -> bool:
        if each.by_layer and (node in timed or node.rpartition(MARK)[0] in timed):
            return timed.get(node) == each.name
        return (allowed := places.get(each.name, ())) is None or node in allowed

    for name, each in rewrites().items():
        if name in places or name in timed.values():
            nodes = {str(node.name) for node in model.graph if wants(each, str(node.name))}
            if changes := each.edit(model, editor, nodes):
                changed[name] = [change.node for change in changes]
    return model if changed else source.clone(), changed


def _copy_to_rewrite(source: ir.Model) -> ir.Model:
    """It has an opset that all rules can write, unless ONNX cannot convert it."""
    with contextlib.suppress(InputError):
        opset = max(each.opset for each in rewrites().values())
        raise_opset(model := source.clone(), opset, "Rewriting")
        return model
    return source.clone()
