"""Judges decoded outputs by their own metric."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.errors import InputError
from trtsmith.formats.options.criteria import EVERY_OUTPUT, LEAST_AGREEMENT, Metric
from trtsmith.formats.records import Decoding
from trtsmith.tasks.comparing import Finding, Rounding, spread
from trtsmith.tasks.contract import DecodedTask, decoded_task
from trtsmith.tasks.scores import EVIDENCE
from trtsmith.verification.agreements import Agreement, bind
from trtsmith.verification.boxes import SCORE_SLACK, Outputs
from trtsmith.verification.cases import Case
from trtsmith.verification.compare import Difference, compare, shape_fault
from trtsmith.verification.judge import Judge, Tallies
from trtsmith.verification.limits import MOST_ERROR, with_slack
from trtsmith.verification.steadiness import Apart


@dataclass(frozen=True, eq=False, kw_only=True)
class DecodedJudge(Judge):
    """The calls hold the decoded outputs with their evidence, and the facts name the former."""

    decoding: Decoding

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, metric in self.criteria.metrics.items():
            if not callable(metric.kind) and metric.kind != self._kind:
                raise InputError(
                    f"Decoded {self.decoding.kind} is judged by {self._kind}. "
                    f"Write --metric {name}={self._kind}:LEAST, or leave it out."
                )

    @property
    def _task(self) -> DecodedTask:
        return decoded_task(self.decoding.kind)

    @property
    def _kind(self) -> str:
        return self._task.metric

    def _samples_of(self, outputs: Mapping[str, np.ndarray]) -> Iterator[Arrays]:
        for row in range(len(outputs[next(iter(self.facts))])):
            yield {name: array[row : row + 1] for name, array in outputs.items()}

    @functools.cached_property
    def _spread(self) -> float:
        chances = (self._task.chances(each[EVIDENCE][0]) for each in self.samples[:16])
        return spread([each for each in chances if each is not None])

    def _finding(self, found: Outputs, expected: Outputs, tolerance: float) -> Finding:
        ours, theirs = ({name: a[0] for name, a in side.items()} for side in (found, expected))
        rounding = Rounding(tolerance, self._spread)
        return self._task.compare(ours, theirs, self.decoding, rounding)

    @functools.cached_property
    def _own(self) -> Agreement:
        named = [m.least for m in self.criteria.metrics.values() if m.kind == self._kind]
        metric = Metric(self._kind, max(named, default=LEAST_AGREEMENT[self._kind]))
        return Agreement(
            metric, list(self.facts), lambda a, b: self._finding(a, b, 0).tally, self.samples
        )

    @functools.cached_property
    def agreements(self) -> dict[str, Agreement]:
        return dict.fromkeys(self.facts, self._own) | {a.outputs[0]: a for a in self._functions}

    @functools.cached_property
    def _functions(self) -> list[Agreement]:
        given = self.criteria.metrics.items()
        return [bind(name, each, self.samples) for name, each in given if callable(each.kind)]

    def notes(self) -> Iterator[str]:
        yield from filter(None, [self._task.weakness(self.samples)])

    def rule(self, name: str, default: float) -> tuple[str, float | None]:
        """Only the scores have a limit too: each may be within reach, and yet all shifted."""
        usual = MOST_ERROR if self.criteria.metrics else min(with_slack(default), SCORE_SLACK)
        given = self.criteria.tolerance_of(name)
        allowed = usual if given is None else given
        return self.agreements[name].metric.name, allowed if name == "scores" else None

    def differences(
        self, case: Case, outputs: Arrays, default: float, apart: Apart | None = None
    ) -> tuple[list[Difference], Tallies]:
        faults = {n: shape_fault(outputs.get(n), case.expected_shape(n, 0)) for n in self.facts}
        faults |= {
            name: "it has NaN or Inf"
            for name, fault in faults.items()
            if not fault and not np.isfinite(outputs[name]).all()
        }
        if any(faults.values()):
            return [Difference(n, not fault, fault=fault) for n, fault in faults.items()], {}
        given = self.criteria.tolerances
        tolerance = min(
            (given[n] for n in given if n != EVERY_OUTPUT), default=given.get(EVERY_OUTPUT, default)
        )
        expected = [sample for part in case.parts for sample in self._samples_of(part.outputs)]
        pairs = list(zip(self._samples_of(outputs), expected, strict=True))
        findings = [self._finding(*pair, tolerance) for pair in pairs]
        keys = [key for part in case.parts for key, _ in self._keyed(part, part.outputs)]
        counted = {each: [each.tally(*pair) for pair in pairs] for each in self._functions}
        counted[self._own] = [each.tally for each in findings]
        tallies = {each: list(zip(keys, found, strict=True)) for each, found in counted.items()}
        return [self._worst(name, findings, default) for name in self.facts], tallies

    def _worst(self, name: str, findings: list[Finding], default: float) -> Difference:
        """Give the figures of the sample that differs most, once ties are settled."""
        rule, allowed = self.rule(name, default)
        worst = Difference(name, True, 0.0, 0.0, 0.0, 1.0)
        for index, finding in enumerate(findings):
            found, expected = finding.pairs.get(name, (np.zeros(0), np.zeros(0)))
            if expected.any():
                own = compare(name, found, expected, math.inf)
                # A few low scores are held to the scale of one sure score.
                error = own.error * min(float(np.linalg.norm(expected)), 1)
                worst = replace(own, error=error, sample=index) if error > worst.error else worst
        excess = 0.0 if allowed is None or not worst.error else worst.error / max(allowed, 1e-30)
        fault = f"in sample {worst.sample}, its error is {worst.error:.2e}" if excess > 1 else None
        return replace(
            worst, passed=not fault, fault=fault, rule=rule, tolerance=allowed, excess=excess
        )
