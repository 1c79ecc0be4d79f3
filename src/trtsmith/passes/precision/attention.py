"""The one mix of types within an attention that TensorRT-RTX 1.6 and 1.7 cannot build.

PyTorch exports `Where(IsNaN(p), 0, p)` behind the softmax. If all three nodes are wide between
narrow products, the builder fuses the attention and then fails an assertion of its own.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from trtsmith.graph.describe import MOVERS

_REASON = "TensorRT cannot build it in 16 bits behind a softmax whose NaN guard is pinned"


class NanGuard(NamedTuple):
    """The names of a softmax's IsNaN and Where, and of the nodes that compute with the result."""

    nodes: frozenset[str]
    readers: frozenset[str]


def nan_guards(model: ir.Model) -> list[NanGuard]:
    found = []
    for choice in (node for node in model.graph.all_nodes() if node.op_type == "Where"):
        test = _maker(choice, "IsNaN")
        if test and _maker(test, "Softmax") and None not in (readers := set(_readers(choice))):
            names = frozenset(str(node.name) for node in readers if node)
            found.append(NanGuard(frozenset({str(test.name), str(choice.name)}), names))
    return found


def _maker(node: ir.Node, operator: str) -> ir.Node | None:
    maker = node.inputs[0].producer() if node.inputs[0] else None
    return maker if maker and maker.op_type == operator else None


def _readers(node: ir.Node) -> Iterator[ir.Node | None]:
    """Look past the nodes that only move the values. None stands for an output of the graph."""
    if any(value.is_graph_output() for value in node.outputs):
        yield None
    for reader in node.successors():
        if reader.op_type in MOVERS:
            yield from _readers(reader)
        elif reader.op_type not in ("Shape", "Size"):
            yield reader


def with_buildable_guards(
    wide: Mapping[str, str], guards: Sequence[NanGuard], pinned: Collection[str]
) -> dict[str, str]:
    """Narrow each wide guard that only narrow nodes read. It selects values, so none changes.

    Where the user pinned the whole guard, its readers are widened instead.
    """
    mended = dict(wide)
    for guard in guards:
        if guard.nodes <= wide.keys() and guard.readers.isdisjoint(wide):
            if free := guard.nodes.difference(pinned):
                mended = {name: reason for name, reason in mended.items() if name not in free}
            else:
                mended |= dict.fromkeys(sorted(guard.readers), _REASON)
    return mended
