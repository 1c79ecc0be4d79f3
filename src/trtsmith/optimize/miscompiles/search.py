"""Tells a fault of TensorRT from rounding, and searches for the cheapest workaround.

Nothing is timed, so that a busy machine finds the same one as an idle machine.
"""

import itertools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from trtsmith.formats.records import Workaround
from trtsmith.graph.describe import is_float
from trtsmith.optimize.miscompiles.parts import Part
from trtsmith.optimize.miscompiles.shrinking import Fault, Shrinker, worst_output
from trtsmith.optimize.miscompiles.workbench import Workbench
from trtsmith.passes.workarounds import apply_workarounds, with_like_nodes, workaround_passes
from trtsmith.runtime.runner import Runner
from trtsmith.verification.compare import Difference
from trtsmith.verification.locate import spread, telling_error

log = logging.getLogger(__name__)

Edits = tuple[Workaround, ...]

_BEYOND_ROUNDING = 0.05  # The emulation lacks TF32, and the order of TensorRT's sums.
_MOST_SITES = 24
_MOST_CURES = 3
# Operators whose result jumps, so that the least rounding ahead of them can change it wholly.
_DECIDING = {
    "ArgMax", "ArgMin", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Hardmax", "Less",
    "LessOrEqual", "Mod", "NonMaxSuppression", "NonZero", "Round", "Sign", "ThresholdedRelu",
    "TopK",
}  # fmt: skip


def beyond_rounding(executed: Difference, emulated: Difference, tolerance: float) -> bool:
    """Say whether an engine's output is too far from the reference for its graph to explain."""
    allowed = executed.tolerance or tolerance
    return executed.error > max(10 * emulated.error, 3 * allowed, _BEYOND_ROUNDING)


def suspicious(executed: Difference, emulated: Difference) -> bool:
    """Say whether a small miss may still be a gross fault in a part that matters little."""
    return executed.error > 3 * emulated.error


@dataclass
class WorkaroundSearch:
    """One search, for one call that an engine gets wrong."""

    bench: Workbench
    whole: Part
    miss: Difference
    tolerance: float
    passes: Callable[[Runner], bool]  # Whether an engine of the whole gets the call right.
    certain: bool  # If not, the miss may be rounding, and only the quick search is made.
    fault: Fault = field(init=False)  # The smallest that has been seen.
    reproduced: bool = field(init=False, default=True)
    out_of_time: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        self.fault = Fault(self.whole, self.miss)
        error = self.miss.error if self.certain else math.inf
        self._shrinker = Shrinker(self.bench, telling_error(error, self.tolerance))
        self._tried: set[tuple[str, tuple[str, ...]]] = set()
        self._decides = self._widening_helps = False

    @property
    def may_be_rounding(self) -> bool:
        """Whether what the search saw leaves hope for wider types."""
        return not self.certain or self._decides or self._widening_helps

    def find(self) -> Edits:
        """Return the workarounds for the faults of the whole, or none if one cannot be avoided."""
        try:
            return self._mend()
        except TimeoutError:
            self.out_of_time = True
            return ()

    def _mend(self) -> Edits:
        found: list[list[Workaround]] = []  # For each fault, its cures.
        while True:
            while rough := self._shrinker.faulty_sections(self._mended(found)):
                if not (cures := self._cures(rough[0])):
                    break
                found.append(cures)
            if found and (best := self._best_for_whole(found)):
                return best
            if not self.certain:
                return self._widest(found, 0)
            if not (cures := self._cures(Fault(self._mended(found), self.miss))):
                return () if self.reproduced else self._widest(found, 0)  # The rest is rounding.
            found.append(cures)

    def _widest(self, found: Sequence[Sequence[Workaround]], rank: int) -> Edits:
        return tuple(with_like_nodes(cure, self.whole.graph) for cure in _ranked(found, rank))

    def _mended(self, found: Sequence[Sequence[Workaround]]) -> Part:
        return self.whole.with_graph(apply_workarounds(self.whole.graph, self._widest(found, 0))[0])

    def _cures(self, rough: Fault) -> list[Workaround]:
        """Shrink a fault, and return the edits that mend its part, the cheapest first."""
        self.fault = rough
        for smaller in self._shrinker.ever_smaller(rough):
            self.fault = smaller
        part, node = self.fault.part, self.fault.node
        self.reproduced = self.fault is not rough or bool(self._shrinker.faults_in([part]))
        self._decides = _decides_on_rounded_values(part.graph)
        if self._decides or not self.reproduced:
            return []
        log.info("The fault shows in %d nodes, which end at %r", len(part.graph.graph), node)
        for costly in (False, True):
            ways = [
                name
                for name, each in workaround_passes().items()
                if each.for_faults and each.costly == costly
            ]
            candidates = self._candidates(ways)
            log.info("Trying %d workarounds", len(candidates))
            singly: list[Edits] = [(candidate,) for candidate in candidates]
            if cures := self._passing(part, singly, self._agreeing(part)):
                self._widening_helps |= any(cure.way == "widen" for (cure,) in cures)
                ranked = sorted(cures, key=_reach)  # Among equals, the ways stay in their order.
                cheapest = self._lasting([cure for (cure,) in ranked], rough)[:_MOST_CURES]
                self._tried.update((cure.way, cure.nodes) for cure in cheapest)
                return cheapest
        return []

    def _candidates(self, ways: Sequence[str]) -> list[Workaround]:
        """Each way goes on single nodes, and on all of the faulty part.

        Nodes that a cut or another workaround added are no place for one.
        """
        graph, everywhere = (
            self.fault.part.graph,
            tuple(str(n.name) for n in self.whole.graph.graph),
        )
        found: list[Workaround] = []
        for way in ways:
            for widest in apply_workarounds(graph, [Workaround(way, everywhere, self.fault.node)])[
                1
            ]:
                singles = [(name,) for name in spread(widest.nodes[::-1], _MOST_SITES)]
                for nodes in dict.fromkeys([*singles, widest.nodes]):
                    if (way, nodes) not in self._tried:
                        found.append(Workaround(way, nodes, self.fault.node))
        return found

    def _lasting(self, cures: list[Workaround], rough: Fault) -> list[Workaround]:
        """Keep the cures that also mend the section, where TensorRT has more to fuse, if any do."""
        size = len(rough.part.graph.graph)
        if not len(self.fault.part.graph.graph) < size < len(self.whole.graph.graph):
            return cures
        widened = {cure: self._widest([[cure]], 0) for cure in cures[:_MOST_SITES]}
        log.info("Trying %d workarounds on the whole section", len(widened))
        passing = self._passing(rough.part, list(widened.values()), self._agreeing(rough.part))
        return [cure for cure, edits in widened.items() if edits in passing] or cures

    def _agreeing(self, part: Part) -> Callable[[Runner], bool]:
        return lambda engine: worst_output(part, engine, self._shrinker.limit).passed

    def _best_for_whole(self, found: Sequence[Sequence[Workaround]]) -> Edits:
        """Try cures on the whole graph, where the faults were seen and on all like nodes.

        The cheapest cure that passes is kept, on all like nodes if it can be: a fault may recur at
        other shapes.
        """
        ranks, width = range(_MOST_CURES), self.bench.width
        scopes = (each for n in ranks for each in (self._widest(found, n), _ranked(found, n)))
        candidates = list(dict.fromkeys(scopes))
        log.info("Trying up to %d workarounds on the whole graph", len(candidates))
        for start in range(0, len(candidates), width):
            if passing := self._passing(self.whole, candidates[start : start + width], self.passes):
                return passing[0]
        return ()

    def _passing(
        self, part: Part, candidates: Sequence[Edits], passes: Callable[[Runner], bool]
    ) -> list[Edits]:
        """Return the candidates with which the part's engine passes."""

        def attempt(candidate: Edits) -> bool:
            graph, _ = apply_workarounds(part.graph, candidate)
            helps = bool(self.bench.attempt(part.with_graph(graph), passes))
            log.debug("%s: %s", candidate, "helps" if helps else "no help")
            return helps

        return list(itertools.compress(candidates, self.bench.each(attempt, candidates)))


def _ranked(found: Sequence[Sequence[Workaround]], rank: int) -> Edits:
    """Pick for each fault its cure of this rank, or its last."""
    return tuple(cures[: rank + 1][-1] for cures in found)


def _reach(edits: Edits) -> int:
    return sum(len(workaround.nodes) for workaround in edits)


def _decides_on_rounded_values(model: ir.Model) -> bool:
    def decides(node: ir.Node) -> bool:
        return node.op_type in _DECIDING or (
            node.op_type == "Cast" and not is_float(node.outputs[0])
        )

    read = (value for node in model.graph if decides(node) for value in node.inputs if value)
    return any(is_float(value) and value.producer() for value in read)
