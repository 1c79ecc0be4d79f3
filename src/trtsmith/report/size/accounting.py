"""An engine's size as parts by cause, which add up to the whole."""

import collections
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trtsmith.graph.io import weights
from trtsmith.report.size.anatomy import Anatomy, Constant
from trtsmith.runtime.tensorrt.layers import Layer

MEASURED, ESTIMATED = "measured", "estimated"
_WEIGHT_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "int8": 1, "int8-weights": 1, "fp8": 1}
_WINOGRAD = re.compile("winograd", re.IGNORECASE)
_EDGE_MASK = re.compile(
    r"edge_?mask|_indexed_|cudnn\w*_(interior|small|medium|large)_", re.IGNORECASE
)
_MOST_LAYERS = 8
_MOST_PADDED = 1.05  # Times a weight's own size.
_LEAST_PART = 100  # Bytes.


@dataclass(frozen=True)
class Part:
    cause: str
    bytes: int
    basis: str  # Measured or estimated.
    evidence: str


@dataclass(frozen=True)
class Growth:
    nodes: tuple[str, ...]
    bytes: int  # Stored for this layer, beyond the source's weights.
    why: str


@dataclass(frozen=True)
class Remedy:
    action: str
    saves_bytes: int | None
    basis: str


@dataclass(frozen=True)
class Size:
    total_bytes: int
    parts: tuple[Part, ...]
    grew_most: tuple[Growth, ...] = ()
    remedies: tuple[Remedy, ...] = ()


def account(
    total: int, plan: Anatomy, source: ir.Model | None, precision: str, layers: Sequence[Layer] = ()
) -> Size:
    """Split the size by cause. The inspector's `layers` serve if the plan lists no constants."""
    ledger = _Ledger(total)
    for profile, size in plan.kernels.items():
        cause = f"kernels of profile {profile}" if profile else "kernels"
        ledger.enter(cause, size, MEASURED, "kernels and their schedule, found in the plan")
    if plan.weight_section is not None:
        ledger.room = min(ledger.room, plan.weight_section)
    if plan.constants:
        _from_constants(ledger, plan.constants, source)
    else:
        _from_layers(ledger, layers, source, precision)
        if plan.weight_section and not (source or layers):
            ledger.enter("weights", plan.weight_section, MEASURED, "the plan's weight section")
    if extra := sum(size for profile, size in plan.kernels.items() if profile):
        ledger.remedies.append(Remedy("Keep one profile (--exact-budget 0)", extra, ESTIMATED))
    if precision == "fp32" and (own := sum(p.bytes for p in ledger.parts if p.cause == "weights")):
        ledger.remedies.append(Remedy("Use --precision fp16", own // 2, ESTIMATED))
    return ledger.close()


def best_first(remedies: Sequence[Remedy]) -> tuple[Remedy, ...]:
    return tuple(sorted(remedies, key=lambda remedy: -(remedy.saves_bytes or 0)))


class _Ledger:
    """Gives no part more than is left, so a poor estimate cannot push the sum past the file."""

    def __init__(self, total: int) -> None:
        self._total = self.room = total
        self.parts: list[Part] = []
        self.growth: list[Growth] = []
        self.remedies: list[Remedy] = []

    def enter(self, cause: str, size: int, basis: str, evidence: str) -> int:
        if (size := min(size, self.room)) >= _LEAST_PART:
            self.parts.append(Part(cause, size, basis, evidence))
            self.room -= size
        return size

    def close(self) -> Size:
        rest = self._total - sum(part.bytes for part in self.parts)
        parts = sorted(self.parts, key=lambda part: -part.bytes)
        parts.append(Part("unexplained", rest, MEASURED, "what the other parts leave"))
        grown = sorted((g for g in self.growth if g.bytes >= 1024), key=lambda g: -g.bytes)
        return Size(
            self._total, tuple(parts), tuple(grown[:_MOST_LAYERS]), best_first(self.remedies)
        )


def _from_constants(ledger: _Ledger, listed: Sequence[Constant], source: ir.Model | None) -> None:
    stored = list(_stored_once(listed))
    folded = [each for each in stored if each.made_up]
    evidence = "constants that the builder made, listed in the plan"
    size = ledger.enter("folded constants", sum(c.bytes for c in folded), MEASURED, evidence)
    ledger.growth += [Growth(c.nodes, c.bytes, f"a constant of shape {c.shape}") for c in folded]
    planes = (c.bytes for c in folded if len(c.shape) == 4 and c.shape[1] == 1 and c.bytes > 65536)
    if padding := sum(planes):
        action = "Pad the first convolution's channels in the graph, as `trtsmith build` does"
        ledger.remedies.append(Remedy(action, min(size, padding), ESTIMATED))
    first = [each for each in stored if not each.made_up and not each.profile]
    grown = list(_larger_layouts(first, source)) if source else []
    larger = sum(each.bytes for each in grown)
    ledger.growth += grown
    copies = _copies_of_shared(first, source) if source else 0
    own = sum(c.bytes for c in first) - larger - copies
    ledger.enter("weights", own, MEASURED, "listed in the plan")
    evidence = "layers that share a weight each store it, as tied embeddings do"
    ledger.enter("copies of shared weights", copies, ESTIMATED, evidence)
    evidence = "more values stored for a layer than the source has"
    ledger.enter("weights in a larger layout", larger, ESTIMATED, evidence)
    again = sum(each.bytes for each in stored if not each.made_up and each.profile)
    ledger.enter("weights stored again", again, ESTIMATED, "later profiles use other layouts")


def _stored_once(listed: Sequence[Constant]) -> Iterator[Constant]:
    # A later profile shares a constant, if an earlier one has its like.
    seen: collections.Counter[tuple] = collections.Counter()
    for profile in sorted({each.profile for each in listed}):
        own: collections.Counter[tuple] = collections.Counter()
        for each in (each for each in listed if each.profile == profile):
            own[key := (each.bytes, each.shape, each.layout)] += 1
            if own[key] > seen[key]:
                yield each
        seen |= own


def _larger_layouts(stored: Sequence[Constant], source: ir.Model) -> Iterator[Growth]:
    """Hold each layer's largest constant against the weights of the nodes fused into it."""
    nodes = {node.name: node for node in source.graph.all_nodes()}
    largest = {each.nodes: each for each in sorted(stored, key=lambda each: each.bytes)}
    for names, each in largest.items():
        own = sum(_weight_count(nodes[name]) for name in names if name in nodes)
        if 0 < own < (count := math.prod(each.shape)):
            why = f"{own:,} weights are stored as {each.shape}"
            yield Growth(names, each.bytes * (count - own) // count, why)


def _copies_of_shared(stored: Sequence[Constant], source: ir.Model) -> int:
    """Count the bytes that further readers of a weight store, each in a constant of its size."""
    left, total = list(stored), 0
    for value in source.graph.initializers.values():
        if value.const_value is None or len(readers := {n.name for n in value.consumers()}) < 2:
            continue
        size, found = value.const_value.size, list[Constant]()
        for each in left:
            if size <= math.prod(each.shape) <= _MOST_PADDED * size and readers & {*each.nodes}:
                readers -= {*each.nodes}
                found.append(each)
        left = [each for each in left if each not in found]
        total += sum(each.bytes for each in found[1:])
    return total


def _weight_count(node: ir.Node) -> int:
    # A quantised weight lies behind its DequantizeLinear.
    makers = (value.producer() for value in node.inputs if value is not None)
    behind = (maker.inputs[0] for maker in makers if maker and maker.op_type == "DequantizeLinear")
    values = (value for value in (*node.inputs, *behind) if value is not None)
    return sum(value.const_value.size for value in values if value.const_value is not None)


def _from_layers(
    ledger: _Ledger, layers: Sequence[Layer], source: ir.Model | None, precision: str
) -> None:
    if own := sum(layer.weight_bytes for layer in layers):
        ledger.enter("weights", own, MEASURED, "the inspector's counts")
    elif source:
        width = _WEIGHT_BYTES.get(precision, 8)
        own = sum(min(tensor.size * width, tensor.nbytes) for tensor in weights(source))
        ledger.enter("weights", own, ESTIMATED, "the source's, in the engine's precision")
    why = "Winograd stores each 3x3 filter as 4x4"
    winograd = [
        Growth(layer.nodes or (layer.name,), layer.weight_bytes * 7 // 9, why)
        for layer in layers
        if _WINOGRAD.search(layer.tactic)
    ]
    ledger.growth += winograd
    ledger.enter("weights in a larger layout", sum(g.bytes for g in winograd), ESTIMATED, why)
    if masked := [layer for layer in layers if _EDGE_MASK.search(layer.tactic)]:
        action = (
            f"Build without edge-mask tactics, whose tables {len(masked)} layers have (such as "
            f"{masked[0].name!r}). --experiments measures it"
        )
        ledger.remedies.append(Remedy(action, None, ESTIMATED))
