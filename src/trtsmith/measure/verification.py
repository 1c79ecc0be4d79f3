"""What a check found."""

from dataclasses import dataclass

from trtsmith.measure.compare import Difference
from trtsmith.shapes import Shapes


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

    def first_miss(self) -> str:
        """The first failure, in words."""
        case = next(case for case in self.cases if not case.passed)
        output = next(output for output in case.outputs if not output.passed)
        shapes = ", ".join(f"{name!r} {shape}" for name, shape in case.shapes.items())
        return (
            f"Output {output.name!r} misses the tolerance of {self.tolerance:g} at {shapes}: "
            f"{output.fault}."
        )
