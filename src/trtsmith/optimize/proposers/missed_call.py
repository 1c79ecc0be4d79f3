"""The smallest call that a result gets wrong, on which proposers try their ideas cheaply."""

import functools

import onnx_ir as ir

from trtsmith.optimize.miscompiles.parts import Part
from trtsmith.optimize.miscompiles.search import beyond_rounding, suspicious
from trtsmith.optimize.outcome import Outcome
from trtsmith.runtime.onnxruntime.runner import OnnxRunner
from trtsmith.runtime.runner import Runner
from trtsmith.verification.compare import Difference
from trtsmith.verification.reference import Reference
from trtsmith.verification.results import CaseResult, Verification


class MissedCall:
    def __init__(self, reference: Reference, outcome: Outcome, miss: Verification) -> None:
        self._reference = reference.in_precision(outcome.recipe.types.precision)
        self._outcome, self.tolerance = outcome, miss.tolerance
        self._case, self.differences = reference.smallest_miss(miss)
        self._profile = outcome.recipe.profile_for(self._case.shapes)

    def on(self, graph: ir.Model) -> Part:
        return Part(graph, self._profile, self._case.inputs)

    def passes(self, runner: Runner) -> bool:
        return self._reference.judge(runner, self._case, self.tolerance).passed

    def excess(self, runner: Runner) -> float:
        """Return how many times its limit the worst figure is."""
        outputs = self._reference.judge(runner, self._case, self.tolerance).outputs
        return max(each.excess for each in outputs)

    def emulated(self, graph: ir.Model) -> CaseResult:
        return self._reference.judge(OnnxRunner(graph, literal=True), self._case, self.tolerance)

    @functools.cached_property
    def _of_its_graph(self) -> dict[str, Difference]:
        return {output.name: output for output in self.emulated(self._outcome.graph).outputs}

    @property
    def beyond_rounding(self) -> list[Difference]:
        """The misses that are too large for the graph to explain."""
        emulated = self._of_its_graph
        return [d for d in self.differences if beyond_rounding(d, emulated[d.name], self.tolerance)]

    @property
    def suspicious(self) -> list[Difference]:
        return [d for d in self.differences if suspicious(d, self._of_its_graph[d.name])]
