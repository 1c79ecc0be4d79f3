"""Tells a fault of TensorRT from rounding, and searches for the cheapest way round it."""

import logging
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from trtsmith.artifact.records import Workaround
from trtsmith.miscompiles.parts import Part, is_float
from trtsmith.miscompiles.shrinking import Fault, Shrinker, worst_output
from trtsmith.miscompiles.workarounds import apply_workarounds, with_like_nodes
from trtsmith.miscompiles.workbench import Workbench
from trtsmith.runtime.runner import Runner
from trtsmith.verification.compare import Difference
from trtsmith.verification.locate import spread, telling_error

log = logging.getLogger(__name__)

_BEYOND_ROUNDING = 0.05  # The emulation lacks TF32, and the order of TensorRT's sums.
_NOISE = 1.03  # Engines within this factor count as equally fast.
_RUNS = 30
_MOST_SITES = 24
_MOST_CURES = 3
# These are tried in turn, each on single nodes and on all of the faulty part.
_ROUNDS = (("negate-inputs", "spell-out"), ("widen", "copy-inputs", "copy-outputs"))
# Operators whose result jumps, so that the least rounding ahead of them can change it wholly.
_DECIDING = {
    "ArgMax", "ArgMin", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Hardmax", "Less",
    "LessOrEqual", "Mod", "NonMaxSuppression", "NonZero", "Round", "Sign", "ThresholdedRelu",
    "TopK",
}  # fmt: skip


def beyond_rounding(executed: Difference, emulated: Difference, tolerance: float) -> bool:
    """Say whether an engine's output is too far from the reference for its graph to explain."""
    return executed.error > max(10 * emulated.error, 3 * tolerance, _BEYOND_ROUNDING)


@dataclass
class WayRound:
    """One search, for one call that an engine gets wrong."""

    bench: Workbench
    whole: Part
    miss: Difference
    tolerance: float
    passes: Callable[[Runner], bool]  # Whether an engine of the whole gets the call right.
    fault: Fault = field(init=False)  # The smallest that has been seen.
    reproduced: bool = field(init=False, default=True)
    out_of_time: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        self.fault = Fault(self.whole, self.miss)
        self._shrinker = Shrinker(self.bench, telling_error(self.miss.error, self.tolerance))
        self._tried: set[tuple[str, tuple[str, ...]]] = set()
        self._decides = self._widening_helps = False

    @property
    def may_be_rounding(self) -> bool:
        """Whether what the search saw leaves hope for wider types."""
        return self._decides or self._widening_helps

    def find(self) -> list[Workaround] | None:
        """Return what makes the whole right, or None if nothing was found by the deadline."""
        try:
            return self._mend()
        except TimeoutError:
            self.out_of_time = True
            return None

    def _mend(self) -> list[Workaround] | None:
        whole, kept = self.whole, list[Workaround]()
        while True:
            for rough in self._suspects(whole):
                if cures := self._cures(rough):
                    break
            else:
                return None
            if best := self._best_for(whole, cures):
                return [*kept, best]
            # The part is mended and the whole is not, so there is another fault to find.
            graph, applied = apply_workarounds(
                whole.graph, [with_like_nodes(cures[0], whole.graph)]
            )
            whole, kept = whole.with_graph(graph), [*kept, *applied]

    def _suspects(self, whole: Part) -> Iterator[Fault]:
        yield from self._shrinker.faulty_sections(whole)[:1]
        yield Fault(whole, self.miss)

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
        for ways in _ROUNDS:
            candidates = self._candidates(ways)
            log.info("Trying %d ways round it", len(candidates))
            if cures := self._passing(part, candidates, self._agrees_with_emulation):
                self._widening_helps |= any(cure.way == "widen" for cure in cures)
                cheapest = sorted(cures, key=lambda c: (len(c.nodes), cures[c]))[:_MOST_CURES]
                self._tried.update((cure.way, cure.nodes) for cure in cheapest)
                return cheapest
        return []

    def _candidates(self, ways: Sequence[str]) -> list[Workaround]:
        # Nodes that a cut or another workaround added are no place for one.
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

    def _agrees_with_emulation(self, engine: Runner) -> bool:
        return worst_output(self.fault.part, engine, self._shrinker.limit).passed

    def _best_for(self, whole: Part, cures: Sequence[Workaround]) -> Workaround | None:
        """Try cures on the whole graph, alone and on all like nodes.

        Of those that are equally fast, the widest is kept: the fault may recur at other shapes.
        """
        scopes = (each for cure in cures for each in (with_like_nodes(cure, whole.graph), cure))
        candidates = list(dict.fromkeys(scopes))[: max(2, self.bench.width)]
        log.info("Trying %d of them on the whole graph", len(candidates))
        if not (passing := self._passing(whole, candidates, self.passes)):
            return None
        enough = _NOISE * min(passing.values())
        return max((c for c in passing if passing[c] <= enough), key=lambda c: len(c.nodes))

    def _passing(
        self, part: Part, candidates: Sequence[Workaround], passes: Callable[[Runner], bool]
    ) -> dict[Workaround, float]:
        """Return the candidates with which the part's engine passes, and its time with each."""

        def seconds(engine: Runner) -> float | None:
            if not passes(engine):
                return None
            return statistics.median(engine._device_seconds(part.inputs, _RUNS) or [0])

        def attempt(candidate: Workaround) -> float | None:
            graph, _ = apply_workarounds(part.graph, [candidate])
            return self.bench.attempt(part.with_graph(graph), seconds)

        timed = zip(candidates, self.bench.each(attempt, candidates), strict=True)
        return {candidate: time for candidate, time in timed if time is not None}


def _decides_on_rounded_values(model: ir.Model) -> bool:
    def decides(node: ir.Node) -> bool:
        return node.op_type in _DECIDING or (
            node.op_type == "Cast" and not is_float(node.outputs[0])
        )

    read = (value for node in model.graph if decides(node) for value in node.inputs if value)
    return any(is_float(value) and value.producer() for value in read)
