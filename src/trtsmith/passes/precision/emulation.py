"""Tries typed graphs on ONNX Runtime, with true rounding, on the few cases that say most."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from trtsmith.passes.precision.budget import Budget
from trtsmith.runtime.onnxruntime.runner import OnnxRunner
from trtsmith.verification.cases import Case
from trtsmith.verification.limits import ENOUGH
from trtsmith.verification.reference import Reference
from trtsmith.verification.results import Verification

_OPERATIONS = 2e10  # What the cases of one trial may cost together: about a second.
_MOST_CASES = 12


class Emulation:
    def __init__(
        self, reference: Reference, tolerance: float, operations_by_value: float, budget: Budget
    ) -> None:
        """`operations_by_value` is what the graph computes for each value of its inputs."""
        self._reference, self._tolerance = reference, tolerance
        self._cost, self._budget = operations_by_value, budget
        self.cases = list(reference.for_the_cpu().cases)
        if len(self._affordable(self.cases)) < len(self.cases):
            singles = (
                reference.shortened(case, 1, start)
                for case in self.cases
                for start in range(len(case.parts))
            )
            distinct = {tuple(case.parts): case for case in singles}.values()
            self.cases = self._affordable(sorted(distinct, key=lambda c: (_is_blank(c), c.size)))

    def _affordable(self, cases: Sequence[Case]) -> list[Case]:
        chosen, spent = list[Case](), 0.0
        for case in cases[:_MOST_CASES]:
            if (spent := spent + self._cost * case.size) > _OPERATIONS and chosen:
                break
            chosen.append(case)
        return chosen

    def check(self, graph: ir.Model, cases: Sequence[Case] = ()) -> Verification:
        with self._budget.trial():
            runner = OnnxRunner(graph, literal=True)
            return self._reference.only(cases or self.cases).check(
                runner, self._tolerance, quiet=True
            )

    def is_excused(self, graph: ir.Model, missed: Verification) -> bool:
        """Tell whether a graph that missed on the few cases passes on all, by their answers."""
        whole, names = (
            self._reference.for_the_cpu(),
            (o.name for o in missed.by_output() if not o.passed),
        )
        may_be = missed.error < math.inf and all(map(whole.outputs.may_be_excused, names))
        return may_be and whole.real_samples >= ENOUGH and self.check(graph, whole.cases).passed

    def _counts(self, found: Verification) -> bool:
        """Tell whether a metric is at stake, which takes many samples."""
        agreements = self._reference.outputs.agreements.values()
        return any(each.metric.least and not each.lenient for each in agreements) or any(
            output._misses_by_answers for case in found.cases for output in case.outputs
        )

    def worst(self, found: Verification, aim: float) -> list[Case]:
        """Return the cases that come off worst in a check of `cases`, of those above the aim."""
        excesses = (max(output.excess for output in result.outputs) for result in found.cases)
        ranked = sorted(zip(excesses, self.cases, strict=True), key=lambda pair: -pair[0])
        above = [case for excess, case in ranked if excess > aim]
        return self._affordable(above if self._counts(found) else above[:2])

    def learn(self, missed: Verification) -> list[Case]:
        """Put first the samples that a check of all cases missed most, and return them."""
        worst = self._reference.worst_cases(missed)
        if not self._counts(missed):
            worst = worst[:2]
        fresh = {tuple(case.parts) for case in worst}
        others = [case for case in self.cases if tuple(case.parts) not in fresh]
        self.cases = worst + self._affordable([*worst[:1], *others])[1:]
        return worst


def _is_blank(case: Case) -> bool:
    return not any(array.any() for part in case.parts for array in part.outputs.values())
