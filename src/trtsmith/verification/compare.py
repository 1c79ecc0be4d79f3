"""Turns the figures of one output into a verdict."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trtsmith.verification.cases import TrendLimit
from trtsmith.verification.figures import Figures, measure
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
    # The figures in which trends are looked for, and the trend that this call misses for.
    _by_sample: Mapping[str, Sequence[float]] = field(
        default_factory=dict, repr=False, compare=False, metadata={"json": False}
    )
    _hold: TrendLimit | None = field(default=None, repr=False, metadata={"json": False})

    def judged_in_words(self) -> str:
        limits = (
            [] if self.tolerance is None else [f"each sample may be off by {self.tolerance:.3g}"]
        )
        if self.agreement is not None and self.least is not None:
            limits.append(
                f"{self.metric} agreement is {self.agreement:.2%}, and must be {self.least:.2%}"
            )
        how = "by" if self.rule in (self.metric, "shape only") else "as"
        return f"{how} {self.rule}: {'; '.join(limits)}".removesuffix(": ")


class Check(NamedTuple):
    """A figure for each sample, its limit, and the words for a miss."""

    figures: np.ndarray
    limit: float
    words: str  # Formatted with the figure and the limit.

    @property
    def excess(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.where(self.figures == 0, 0.0, self.figures / self.limit)


def with_slack(tolerance: float, times: float, most: float) -> float:
    """Widen a tolerance for what is noisier, but never so far that it could be ruined."""
    return min(times * tolerance, max(tolerance, most))


def value_checks(figures: Figures, allowed: float, tolerance: float) -> list[Check]:
    """List the checks of every output's values. `allowed` may exceed the `tolerance`."""
    small = "its small channels have an error of {:.2e} (they may have {:g})"
    centred = "without the offset that its rows share, its error is {:.2e} (it may be {:g})"
    return [
        Check(figures.errors, allowed, "its error is {:.2e}"),
        Check(figures.channel_errors, max(allowed, with_slack(tolerance, 5, 0.25)), small),
        Check(figures.centred_errors, max(allowed, with_slack(tolerance, 5, 0.1)), centred),
    ]


def shape_fault(output: np.ndarray | None, shape: tuple[int, ...]) -> str | None:
    if output is None:
        return "the output is missing"
    return None if np.shape(output) == shape else f"its shape is {np.shape(output)}, not {shape}"


def verdict(name: str, figures: Figures, checks: list[Check]) -> Difference:
    if figures.misplaced:
        words = f"it has {figures.nan} NaN and {figures.inf} Inf, and not where the reference has"
        return Difference(name, False, nan=figures.nan, inf=figures.inf, fault=words)
    checks = [check for check in checks if check.figures.size]
    missed = next((check for check in checks if check.excess.max() > 1), None)
    worst = missed or max(checks, key=lambda check: check.excess.max(), default=None)
    sample = int(worst.excess.argmax()) if worst else 0
    fault = missed.words.format(missed.figures[sample], missed.limit) if missed else None
    if missed and len(missed.figures) > 1:
        fault = f"in sample {sample}, {fault}"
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
        excess=max((float(check.excess.max()) for check in checks), default=0.0),
    )


def compare(
    name: str, output: np.ndarray | None, reference: np.ndarray, tolerance: float
) -> Difference:
    """Compare two lone tensors as wholes, with nothing known of what they mean."""
    if (fault := shape_fault(output, reference.shape)) or output is None:
        return Difference(name, False, fault=fault)
    scales = Scales.of([reference[None]], first_channels=2)
    figures = measure(np.asarray(output)[None], reference[None], scales)
    return verdict(name, figures, value_checks(figures, tolerance, tolerance)[:2])
