"""What a check found."""

from dataclasses import dataclass, field
from typing import Any

from trtsmith.core.shapes import Shapes
from trtsmith.verification.compare import Difference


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
    # By output: the reference and the result for one sample.
    example: dict[str, tuple[Any, Any]] = field(repr=False, compare=False, metadata={"json": False})

    def by_output(self) -> list[Difference]:
        """Each output's worst figures over all cases, and its mean agreement."""
        worst = []
        for found in zip(*(case.outputs for case in self.cases), strict=True):
            pairs = zip(found, self.cases, strict=True)
            scores = [
                o.agreement
                for o, case in pairs
                if o.agreement is not None
                for _ in range(case.batch)
            ]
            largest = {
                k: max(getattr(o, k) for o in found)
                for k in ("error", "max_absolute", "max_relative")
            }
            worst.append(
                Difference(
                    found[0].name,
                    all(each.passed for each in found),
                    **largest,
                    cosine=min(each.cosine for each in found),
                    nan=sum(each.nan for each in found),
                    inf=sum(each.inf for each in found),
                    metric=found[0].metric,
                    agreement=sum(scores) / len(scores) if scores else None,
                )
            )
        return worst

    def first_miss(self) -> str:
        """The first failure, in words."""
        case = next(case for case in self.cases if not case.passed)
        output = next(output for output in case.outputs if not output.passed)
        shapes = ", ".join(f"{name!r} {shape}" for name, shape in case.shapes.items())
        return (
            f"Output {output.name!r} misses the tolerance of {self.tolerance:g} at {shapes}: "
            f"{output.fault}."
        )
