"""What `accelerate` returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from typing_extensions import Self

TENSORRT, ONNX_RUNTIME, PYTORCH = "tensorrt", "onnxruntime", "pytorch"


@dataclass
class Calls:
    """A part's calls since `accelerate` returned."""

    on_engine: int = 0
    fallbacks: dict[str, int] = field(default_factory=dict)  # Those that PyTorch ran, by cause.


@dataclass(frozen=True)
class Part:
    """One module of the pipeline."""

    name: str  # As in `named_modules`, after the attribute that holds the model.
    runs_on: str  # "tensorrt", "onnxruntime" or "pytorch".
    reason: str
    speedup: float | None  # Over its calls in the run. None if no engine was timed.
    share: float  # Of the run's time in PyTorch.
    precision: str | None = None
    cached: bool = False  # Whether its engines came from the cache.
    calls: Calls = field(default_factory=Calls)


@dataclass(frozen=True)
class Acceleration:
    """Printing it gives a table. As a context manager, it restores the target at the end."""

    passed: bool  # Whether the run's result is still the same.
    verdict: str  # What was compared, and how near it is.
    parts: list[Part]
    seconds_before: float
    seconds_after: float
    notes: tuple[str, ...]
    _restore: Callable[[], None] = field(repr=False, compare=False, metadata={"json": False})

    @property
    def speedup(self) -> float:
        """That of the whole run."""
        return self.seconds_before / self.seconds_after

    def restore(self) -> None:
        """Give each module its own `forward` back, and free the engines."""
        self._restore()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def __str__(self) -> str:
        header = ("part", "runs on", "share", "speed-up", "reason")
        before, after = self.seconds_before * 1e3, self.seconds_after * 1e3
        return "\n".join(
            [
                *_aligned([header, *map(_row, self.parts)]),
                *self.notes,
                f"The run took {before:,.1f} ms, and now takes {after:,.1f} ms: "
                f"{self.speedup:.2f}x.",
                f"{'PASSED' if self.passed else 'FAILED'}: {self.verdict}",
            ]
        )


def label(name: str) -> str:
    return name or "(the model)"


def _row(part: Part) -> tuple[str, ...]:
    speedup = "" if part.speedup is None else f"{part.speedup:.2f}x"
    return label(part.name), part.runs_on, f"{part.share:.0%}", speedup, part.reason


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
