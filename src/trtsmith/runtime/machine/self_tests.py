"""What the longer test of `doctor` finds."""

from dataclasses import dataclass

PASSED, FAILED, UNSUPPORTED, NOT_RUN = "passed", "FAILED", "not supported", "built, but not run"


@dataclass(frozen=True)
class SelfTest:
    model: str
    precision: str
    outcome: str
    detail: str
    error: float | None = None
    ms: float | None = None  # From NumPy to NumPy.
