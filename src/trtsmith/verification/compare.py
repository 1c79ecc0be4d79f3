"""Turns the figures of one output into a verdict."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trtsmith.verification.cases import Case, SampleKey
from trtsmith.verification.figures import Figures, measure
from trtsmith.verification.limits import with_slack
from trtsmith.verification.scales import Scales


@dataclass(frozen=True)
class Difference:
    """One output in one call. `error` is the largest relative L2 error of any of its samples."""

    name: str
    passed: bool
    error: float = math.inf
    max_absolute: float = math.inf
    max_relative: float = math.inf  # Over the elements whose reference is not zero.
    cosine: float = 0.0
    nan: int = 0
    inf: int = 0
    channel_error: float = 0.0  # The error of the channels that are far smaller than the rest.
    metric: str | None = None
    agreement: float | None = None
    fault: str | None = None
    rule: str = "values"  # What judged it.
    tolerance: float | None = None  # What `error` may be. None if a metric alone decides.
    least: float | None = None  # What `agreement` must be, over all calls together.
    sample: int = 0  # The place in the batch of the one that comes off worst.
    excess: float = field(default=math.inf, metadata={"json": False})  # Above 1, it misses.
    unrunnable: bool = field(default=False, metadata={"json": False})  # The model failed to run.
    # Whether it is beyond a limit that rounding might raise, which could not be measured.
    _waived: bool = field(default=False, repr=False, metadata={"json": False})
    # For each row of the call: its error, and whether that is beyond a limit.
    _rows: Sequence[tuple[float, bool]] = field(
        default=(), repr=False, compare=False, metadata={"json": False}
    )
    # Judges it again, for where enough answers of the model's stated task are unchanged.
    _excuse: Callable[[], "Difference"] | None = field(
        default=None, repr=False, compare=False, metadata={"json": False}
    )

    @property
    def _misses_by_answers(self) -> bool:
        """Whether it misses its metric, though no sample is beyond a limit."""
        return bool(self.metric) and not self.passed and not any(far for _, far in self._rows)

    def _by_sample(self, case: Case) -> dict[SampleKey, tuple[float, bool]]:
        """Return `_rows` by sample. One that the call repeats has the worst of its places."""
        count, found = len(self._rows) // len(case.parts), dict[SampleKey, tuple[float, bool]]()
        keys = (key for part in case.parts for key in part.keys(count))
        for key, (error, misses) in zip(keys, self._rows, strict=False):
            most, missed = found.get(key, (0.0, False))
            found[key] = max(most, error), missed or misses
        return found

    def judged_in_words(self) -> str:
        limits = (
            [] if self.tolerance is None else [f"each sample may be off by {self.tolerance:.3g}"]
        )
        if self.agreement is not None:
            least = f", and must be {self.least:.2%}" if self.least else ""
            limits.append(f"{self.metric} agreement is {self.agreement:.2%}{least}")
        how = "by" if self.rule in (self.metric, "shape only") else "as"
        return f"{how} {self.rule}: {'; '.join(limits)}".removesuffix(": ")


class Check(NamedTuple):
    """A figure for each sample, its limit, and the words for a miss."""

    figures: np.ndarray
    limit: float | np.ndarray
    words: str  # Formatted with the figure and the limit.
    waived: bool = False  # Whether a sample missed, and its limit was lifted for want of a measure.

    @property
    def excess(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.where(self.figures == 0, 0.0, self.figures / self.limit)

    @property
    def misses(self) -> bool:
        return bool((self.excess > 1).any())


def value_checks(figures: Figures, tolerance: float) -> list[Check]:
    """Check the whole of each sample, and then the parts that the rest of it would hide."""
    parts = {
        "its small channels have an error of": figures.channel_errors,
        "without the offset that its rows share, its error is": figures.centred_errors,
        "its logarithms have an error of": figures.log_errors,
    }
    return [
        Check(figures.errors, tolerance, "its error is {:.2e}"),
        *(
            Check(f, with_slack(tolerance), w + " {:.2e} (the limit is {:.3g})")
            for w, f in parts.items()
        ),
    ]


def row_checks(figures: Figures, tolerance: float) -> list[Check]:
    words = "one of its rows has an error of {:.2e}, and rounding explains only {:.2e}"
    return [Check(figures.row_errors, tolerance, words)]


def shape_fault(output: np.ndarray | None, shape: tuple[int, ...]) -> str | None:
    if output is None:
        return "the output is missing"
    return None if np.shape(output) == shape else f"its shape is {np.shape(output)}, not {shape}"


def verdict(name: str, figures: Figures, checks: list[Check]) -> Difference:
    if figures.misplaced:
        words = f"it has {figures.nan} NaN and {figures.inf} Inf, and not where the reference has"
        return Difference(name, False, nan=figures.nan, inf=figures.inf, fault=words)
    checks = [check for check in checks if check.figures.size]
    missed = next((check for check in checks if check.misses), None)
    worst = missed or max(checks, key=lambda check: check.excess.max(), default=None)
    sample = int(worst.excess.argmax()) if worst else 0
    limits = np.broadcast_to(missed.limit, missed.figures.shape) if missed else np.zeros(0)
    fault = missed.words.format(missed.figures[sample], limits[sample]) if missed else None
    if missed and len(missed.figures) > 1:
        fault = f"in sample {sample}, {fault}"
    excesses = np.max([np.zeros_like(figures.errors), *(check.excess for check in checks)], 0)
    return Difference(
        name,
        passed=not missed,
        error=float(figures.errors.max(initial=0)),
        max_absolute=figures.max_absolute,
        max_relative=figures.max_relative,
        cosine=figures.cosine,
        nan=figures.nan,
        inf=figures.inf,
        channel_error=float(figures.channel_errors.max(initial=0)),
        fault=fault,
        sample=sample,
        excess=float(excesses.max(initial=0)),
        _waived=any(check.waived for check in checks),
        _rows=list(zip(figures.errors.tolist(), (excesses > 1).tolist(), strict=True)),
    )


def compare(
    name: str, output: np.ndarray | None, reference: np.ndarray, tolerance: float
) -> Difference:
    """Compare two lone tensors as wholes, with nothing known of what they mean."""
    if (fault := shape_fault(output, reference.shape)) or output is None:
        return Difference(name, False, fault=fault)
    scales = Scales.of([reference[None]], first_channels=2)
    figures = measure(np.asarray(output)[None], reference[None], scales)
    return verdict(name, figures, value_checks(figures, tolerance)[:2])
