"""Finds the smallest part of a graph whose engine departs from its emulation."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trtsmith.graph.names import MARK
from trtsmith.optimize.miscompiles.parts import Part
from trtsmith.optimize.miscompiles.workbench import Workbench
from trtsmith.runtime.onnxruntime.probe import inner_tensors
from trtsmith.runtime.runner import Runner
from trtsmith.verification.compare import Difference, compare
from trtsmith.verification.locate import ever_earlier, spread

log = logging.getLogger(__name__)

_LEAST_STRIDE = 16  # Nodes. Fusions seldom reach further.
_PROBES = 8  # In each round, on any number of cores: else those would decide what is found.


@dataclass(frozen=True)
class Fault:
    part: Part
    difference: Difference  # Of an output of the part, from the emulation.

    @property
    def node(self) -> str:
        """The name of the node that gives the wrong output."""
        (output,) = (v for v in self.part.graph.graph.outputs if v.name == self.difference.name)
        while (node := output.producer()) and node.op_type == "Cast" and node.predecessors():
            output = node.inputs[0] or output
        return str((node or output).name).partition(MARK)[0]


def worst_output(part: Part, engine: Runner, limit: float) -> Difference:
    """Compare an engine with the emulation of its part."""
    outputs = engine(part.inputs)
    found = [compare(n, outputs.get(n), wanted, limit) for n, wanted in part.emulate().items()]
    return max(found, key=lambda difference: (not difference.passed, difference.error))


@dataclass(frozen=True)
class Shrinker:
    bench: Workbench
    limit: float  # The error that rounding cannot explain.

    def measure(self, part: Part) -> Difference | None:
        return self.bench.attempt(part, lambda engine: worst_output(part, engine, self.limit))

    def faults_in(self, parts: Sequence[Part]) -> list[Fault]:
        measured = zip(parts, self.bench.each(self.measure, parts), strict=True)
        return [Fault(part, found) for part, found in measured if found and not found.passed]

    def faulty_sections(self, whole: Part) -> list[Fault]:
        """Try short sections that overlap. Together they cost only as much as two whole engines.

        Cutting may hide a fault, or cause one that the whole does not have.
        """
        count = len(whole.graph.graph)
        stride = max(_LEAST_STRIDE, math.ceil(count / (_PROBES + 1)))
        spans = [range(start, start + 2 * stride) for start in range(0, count - stride, stride)]
        if len(spans) < 2:
            return []
        log.info("Locating the fault in %d sections of %d nodes", len(spans), 2 * stride)
        return self.faults_in(whole.sections(spans))

    def ever_smaller(self, fault: Fault) -> Iterator[Fault]:
        """Yield smaller and smaller parts that show the fault: find its end, and then its start."""
        part, bench = fault.part, self.bench
        tensors, output = inner_tensors(part.graph), fault.difference.name

        def measure(name: str) -> Difference | None:
            return self.measure(part.up_to([name]))

        if output in tensors:
            earlier = ever_earlier(tensors, output, measure, _PROBES, bench.width, bench.deadline)
            for found in earlier:
                yield (fault := Fault(part.up_to([found.name]), found))
        yield from self._later_starts(fault.part)

    def _later_starts(self, part: Part) -> Iterator[Fault]:
        nodes = list(part.graph.graph)
        starts = [
            index + 1
            for index, node in enumerate(nodes[:-1])
            if any(value.name in part.joints for value in node.outputs)
        ]
        while starts:
            log.info("Shrinking the faulty part: %d nodes are in doubt", len(starts))
            chosen = spread(starts, _PROBES)
            tails = part.sections([range(start, len(nodes)) for start in chosen])
            faults = self.faults_in(tails)
            last = chosen[tails.index(faults[-1].part)] if faults else 0
            beyond = min((start for start in chosen if start > last), default=len(nodes))
            starts = [start for start in starts if last < start < beyond]
            yield from faults[-1:]
