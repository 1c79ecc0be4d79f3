"""Equivalent graphs that TensorRT runs faster. Each file holds one rule.

A rule looks at one node. If it applies, it adds nodes ahead of it and returns the value that takes
the place of the node's output. Rules work on graphs of any float type.
"""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from trtsmith.graph.edit import Editor
from trtsmith.graph.rewrites import space_to_depth
from trtsmith.graph.tidy import drop_unused

Rule = Callable[[ir.Node, Editor], ir.Value | None]

RULES: dict[str, Rule] = {
    "space-to-depth": space_to_depth.rewrite,
}
DEFAULT = ("space-to-depth",)  # The others win on some models only, so `--tune` tries them.
_OLDEST_OPSET = 13


def apply_rewrites(source: ir.Model, names: Iterable[str]) -> tuple[ir.Model, dict[str, list[str]]]:
    """A rewritten copy, and the nodes that each rule replaced."""
    model = source.clone()
    changed: dict[str, list[str]] = {}
    if model.opset_imports.get("", 0) < _OLDEST_OPSET:
        return model, changed
    editor = Editor(model)
    for name in filter(set(names).__contains__, RULES):
        for node in list(model.graph):
            if not node.domain and (result := RULES[name](node, editor)) is not None:
                old = node.outputs[0]
                result.type, result.shape = old.type, old.shape
                old.replace_all_uses_with(result, replace_graph_outputs=True)
                old.name, result.name = result.name, old.name
                changed.setdefault(name, []).append(str(node.name))
        drop_unused(model)
    return model, changed
