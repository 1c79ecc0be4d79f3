"""Equivalent graphs that TensorRT runs faster. Each file holds one rule, `rewrite`.

A rule looks at one node of a graph of any float type. If it applies, it inserts nodes with
`add(op, *inputs, **attributes)`, and returns the value that takes the place of the node's output.
One that changes other nodes too takes the `Editor` for `add`, and returns whether it applied.
"""

import functools
import importlib
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from trtsmith.graph.edit import Editor
from trtsmith.graph.names import MARK
from trtsmith.graph.tidy import drop_unused

_IN_ORDER = (
    "stored-constants",
    "aligned-channels",
    "space-to-depth",
    "channel-padding",
    "small-group-norm",
    "group-norm",
    "transposed-convolution",
    "upsampled-convolution",
    "paired-columns",
    "weighted-sum",
    "small-groups",
    "single-pixel",
    "small-map-mean",
    "tanh-gelu",
    "plain-transpose",
    "aligned-heads",
    "late-scale",
    "unbiased-attention",
)
# These win on some layers and lose on others, so a node gets one only once it has been timed.
TIMED_ONLY = (
    "sub-pixel",
    "dense-groups",
    "wide-groups",
    "grouped-product",
    "shifted-sums",
    "shifted-taps",
    "blocked-convolution",
)
# These gain between layers, or too little in each to be timed in a small engine.
NOT_BY_LAYER = (
    "stored-constants",
    "aligned-channels",
    "single-pixel",
    "small-map-mean",
    "tanh-gelu",
    "plain-transpose",
    "aligned-heads",
    "late-scale",
    "unbiased-attention",
)
AS_IT_IS = ""  # The form of a node that no rule is to touch.
_EDITING = ("stored-constants", "aligned-channels", "aligned-heads", "unbiased-attention")
RULES = {
    n: importlib.import_module(f"{__name__}.{n.replace('-', '_')}").rewrite
    for n in _IN_ORDER + TIMED_ONLY
}
_OLDEST_OPSET = 13


def default_rewrites(flavour: str, target: str | None) -> tuple[str, ...]:
    """Choose for a GPU such as "sm90". Added arithmetic is used only where it was measured.

    All were made for the kernels of TensorRT-RTX, so TensorRT proper gets none untimed.
    """
    rules = _IN_ORDER if flavour == "rtx" else ()
    return tuple(name for name in rules if name != "paired-columns" or target == "sm90")


def apply_rewrites(
    source: ir.Model, rules: Iterable[str], forms: Mapping[str, str] | None = None
) -> tuple[ir.Model, dict[str, list[str]]]:
    """Return a rewritten copy, and the nodes that each rule replaced.

    Given such a result as `rules`, it repeats that. A node in `forms` gets that rule alone.
    """
    chosen, timed = set(rules), forms or {}

    def wants(rule: str, name: str) -> bool:
        if rule not in NOT_BY_LAYER and (name in timed or name.rpartition(MARK)[0] in timed):
            return timed.get(name) == rule
        return rule in chosen and (not isinstance(rules, Mapping) or name in rules[rule])

    model = source.clone()
    changed: dict[str, list[str]] = {}
    if model.opset_imports.get("", 0) < _OLDEST_OPSET:
        return model, changed
    editor = Editor(model)
    for name in filter({*chosen, *timed.values()}.__contains__, RULES):
        for node in [
            node for node in model.graph if not node.domain and wants(name, str(node.name))
        ]:
            if _apply(name, node, editor):
                changed.setdefault(name, []).append(str(node.name))
        drop_unused(model)
    return model, changed


def _apply(rule: str, node: ir.Node, editor: Editor) -> bool:
    if rule in _EDITING:
        return RULES[rule](node, editor)
    if (result := RULES[rule](node, functools.partial(editor.before, node))) is not None:
        editor.replace(node, result)
    return result is not None
