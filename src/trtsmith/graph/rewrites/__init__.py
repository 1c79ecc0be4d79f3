"""Equivalent graphs that TensorRT runs faster. Each file holds one rule.

A rule looks at one node. If it applies, it adds nodes ahead of it and returns the value that takes
the place of the node's output. Rules work on graphs of any float type.
"""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from trtsmith.graph.edit import Editor
from trtsmith.graph.rewrites import (
    channel_padding,
    group_norm,
    paired_columns,
    small_group_norm,
    space_to_depth,
    transposed_convolution,
    upsampled_convolution,
    weighted_sum,
)
from trtsmith.graph.tidy import drop_unused

Rule = Callable[[ir.Node, Editor], ir.Value | None]

RULES: dict[str, Rule] = {
    "space-to-depth": space_to_depth.rewrite,
    "channel-padding": channel_padding.rewrite,
    "small-group-norm": small_group_norm.rewrite,
    "group-norm": group_norm.rewrite,
    "transposed-convolution": transposed_convolution.rewrite,
    "upsampled-convolution": upsampled_convolution.rewrite,
    "paired-columns": paired_columns.rewrite,
    "weighted-sum": weighted_sum.rewrite,
}
_OLDEST_OPSET = 13


def default_rewrites(target: str | None) -> tuple[str, ...]:
    """For a GPU such as "sm90". A rule that adds arithmetic is used only where it was measured."""
    return tuple(name for name in RULES if name != "paired-columns" or target == "sm90")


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
                editor.replace(node, result)
                changed.setdefault(name, []).append(str(node.name))
        drop_unused(model)
    return model, changed
