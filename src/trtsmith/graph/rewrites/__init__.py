"""Equivalent graphs that TensorRT runs faster. Each file holds one rule, `rewrite`.

A rule looks at one node of a graph of any float type. If it applies, it inserts nodes with
`add(op, *inputs, **attributes)`, and returns the value that takes the place of the node's output.
"""

import functools
import importlib
from collections.abc import Iterable

import onnx_ir as ir

from trtsmith.graph.edit import Editor
from trtsmith.graph.tidy import drop_unused

_IN_ORDER = (
    "space-to-depth",
    "channel-padding",
    "small-group-norm",
    "group-norm",
    "transposed-convolution",
    "upsampled-convolution",
    "paired-columns",
    "weighted-sum",
)
RULES = {n: importlib.import_module(f"{__name__}.{n.replace('-', '_')}").rewrite for n in _IN_ORDER}
_OLDEST_OPSET = 13


def default_rewrites(target: str | None) -> tuple[str, ...]:
    """Choose for a GPU such as "sm90". Added arithmetic is used only where it was measured."""
    return tuple(name for name in RULES if name != "paired-columns" or target == "sm90")


def apply_rewrites(source: ir.Model, names: Iterable[str]) -> tuple[ir.Model, dict[str, list[str]]]:
    """Return a rewritten copy, and the nodes that each rule replaced."""
    model = source.clone()
    changed: dict[str, list[str]] = {}
    if model.opset_imports.get("", 0) < _OLDEST_OPSET:
        return model, changed
    editor = Editor(model)
    for name in filter(set(names).__contains__, RULES):
        for node in [node for node in model.graph if not node.domain]:
            if (result := RULES[name](node, functools.partial(editor.before, node))) is not None:
                editor.replace(node, result)
                changed.setdefault(name, []).append(str(node.name))
        drop_unused(model)
    return model, changed
