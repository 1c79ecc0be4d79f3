"""What a check found."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trtsmith.core.shapes import Shapes
from trtsmith.verification.cases import SEQUENCE
from trtsmith.verification.compare import Difference
from trtsmith.verification.counting import Count
from trtsmith.verification.shown_boxes import Sighting


@dataclass(frozen=True)
class CaseResult:
    label: str
    shapes: Shapes
    batch: int
    outputs: tuple[Difference, ...]

    @property
    def passed(self) -> bool:
        return all(output.passed for output in self.outputs)


@dataclass(frozen=True)
class ChangedSample:
    sample: str  # Where it is in the data.
    output: str  # The first in which its answer changed, or its error is beyond the limit.
    error: float | None


@dataclass(frozen=True)
class Verification:
    passed: bool
    engine_executed: bool
    ran_on: str
    tolerance: float
    error: float  # The largest relative L2 error of any output in any case.
    real_samples: int  # 0 if the inputs were noise.
    data: str
    batch_sizes: tuple[int, ...]
    cases: tuple[CaseResult, ...]
    notes: tuple[str, ...]
    agreements: dict[str, float]  # By output that has a metric, over all samples.
    # By output: the reference and the result for one sample.
    example: dict[str, tuple[Any, Any]] = field(repr=False, compare=False, metadata={"json": False})
    counts: dict[str, Count] = field(default_factory=dict)  # Likewise.
    changed: tuple[ChangedSample, ...] = ()
    partial: bool = False  # Whether it lacked samples of the build, or a measure of rounding.
    _sightings: tuple[Sighting, ...] = field(
        default=(), repr=False, compare=False, metadata={"json": False}
    )

    @property
    def _excess(self) -> float:
        """How many times its limit the worst figure is."""
        return max(output.excess for case in self.cases for output in case.outputs)

    def by_output(self) -> list[Difference]:
        """Return each output's worst figures over all cases, and its agreement over all samples."""
        return [
            replace(
                max(
                    found,
                    key=lambda each: (each.tolerance is not None or bool(each.metric), each.excess),
                ),
                passed=all(each.passed for each in found),
                error=max(each.error for each in found),
                max_absolute=max(each.max_absolute for each in found),
                max_relative=max(each.max_relative for each in found),
                cosine=min(each.cosine for each in found),
                nan=sum(each.nan for each in found),
                inf=sum(each.inf for each in found),
                agreement=self.agreements.get(found[0].name),
            )
            for found in zip(*(case.outputs for case in self.cases), strict=True)
        ]

    def in_words(self) -> str:
        """Say in one line what was proven, and what was not."""
        subject = "the engine ran" if self.engine_executed else "the graph ran on the CPU"
        real = f"{self.real_samples} real sample{'s' * (self.real_samples != 1)}"
        limits = {each.tolerance for each in self.by_output() if each.tolerance is not None}
        figures = [f"error {self.error:.2e}"]
        if len(limits) == 1 and not (self.passed and self.error > min(limits)):  # Under a metric.
            figures.append(f"tolerance {min(limits):.3g}")
        found = "; ".join([", ".join(figures), *self._answers_in_words()])
        lacks = {
            "graph only": not self.engine_executed,
            "noise only": not self.real_samples,
            "a partial check": self.partial,
        }
        caveats = ", ".join(words for words, holds in lacks.items() if holds)
        verdict = "FAILED" if not self.passed else f"PASSED ({caveats})" if caveats else "PASSED"
        return f"{verdict}: {subject} with {real if self.real_samples else 'noise'}; {found}"

    def _answers_in_words(self) -> Iterator[str]:
        """One pixel changes a mask, so the count says little there without the metric's score."""
        if self.counts and self.real_samples:
            name, count = min(self.counts.items(), key=lambda each: each[1].bound)
            if not math.isclose(self.agreements[name] * count.samples, count.unchanged):
                yield f"{count.metric} agreement is {self.agreements[name]:.2%}"
            yield count.in_words()

    def first_miss(self) -> str:
        """Describe the first failure. One that is within the tolerance may follow from another."""
        misses = ((case, o) for case in self.cases for o in case.outputs if not o.passed)
        case, output = min(misses, key=lambda pair: pair[1].error <= (pair[1].tolerance or -1))
        shapes = ", ".join(f"{name!r} {shape}" for name, shape in case.shapes.items())
        limit = self.tolerance if output.tolerance is None else output.tolerance
        missed = f"the tolerance of {limit:.3g}"
        if output._misses_by_answers:
            missed = "its metric"
        elif output.metric and output.tolerance is None:
            missed = "what rounding allows"
        elif output.error <= limit:
            missed = "a check"
        when = ", with the state fed back from earlier calls" if case.label == SEQUENCE else ""
        return f"Output {output.name!r} misses {missed} at {shapes}{when}: {output.fault}."


@dataclass(frozen=True)
class Divergence:
    """`node` is a node of the source, or None if none was found. `method` says how or why."""

    node: str | None
    method: str
    operator: str | None = None
    tensor: str | None = None
    error: float | None = None
    fault: str | None = None

    def in_words(self) -> str:
        if self.node is None:
            return f"The first divergence was not found: {self.method}."
        tensor = f", tensor {self.tensor!r}" if self.tensor else ""
        return f"First divergence: {self.node!r} ({self.operator}){tensor}: {self.fault}."


@dataclass(frozen=True)
class CandidateResult:
    path: Path
    precision: str
    verification: Verification
    first_divergence: Divergence | None
    notes: tuple[str, ...]
    narrow_share: float | None = None  # Of the arithmetic, in that precision.


@dataclass(frozen=True)
class VerifyResult:
    passed: bool
    first_divergence: Divergence | None  # That of the first candidate to miss.
    candidates: tuple[CandidateResult, ...]
