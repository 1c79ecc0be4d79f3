"""How far one output is from its reference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trtsmith.verification import agreement, scales


@dataclass(frozen=True)
class Difference:
    """`error` is the relative L2 error, ||out - ref|| / ||ref||, which tolerances apply to."""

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
    unrunnable: bool = field(default=False, metadata={"json": False})  # The model failed to run.


def channel_tolerance(tolerance: float) -> float:
    """Small channels are noisier, so they get some slack, but never enough to be ruined."""
    return min(5 * tolerance, max(tolerance, 0.25))


def compare(
    name: str,
    output: np.ndarray | None,
    reference: np.ndarray,
    tolerance: float,
    metric: str | None = None,
    channels: Sequence[scales.SmallChannels] | None = None,
) -> Difference:
    """`channels` are by default those that this reference alone shows."""
    if output is None:
        return Difference(name, False, fault="the output is missing")
    if output.shape != reference.shape:
        return Difference(name, False, fault=f"its shape is {output.shape}, not {reference.shape}")
    with np.errstate(all="ignore"):
        out, ref = np.array(output, np.float64, ndmin=1), np.array(reference, np.float64, ndmin=1)
        nan, inf = int(np.isnan(out).sum()), int(np.isinf(out).sum())
        special = ~(np.isfinite(out) & np.isfinite(ref))
        if not np.array_equal(out[special], ref[special], equal_nan=True):
            theirs = int((~np.isfinite(ref)).sum())
            words = f"it has {nan} NaN and {inf} Inf, not where the reference has its {theirs}"
            return Difference(name, False, nan=nan, inf=inf, fault=words)
        out[special] = ref[special] = 0
        gap = np.abs(out - ref)
        fills = scales.fill_values(ref)
        error = _error(gap, ref, reference.dtype, fills)
        largest = float(gap.max(initial=0))
        relative = np.divide(gap, np.abs(ref), out=np.zeros_like(gap), where=ref != 0)
        norms = _norm(out) * _norm(ref)
        cosine = float(np.vdot(out, ref)) / norms if norms else float(error == 0)
        if fills is not None:
            gap = np.where(fills, 0, gap)
        channels = scales.small_channels([reference]) if channels is None else channels
        channel_error = max((group.error(gap) for group in channels), default=0.0)
    fault = None
    if not error <= tolerance:
        fault = f"its error is {error:.2e}"
    elif channel_error > channel_tolerance(tolerance):
        fault = (
            f"its small channels have an error of {channel_error:.2e} "
            f"(they may have {channel_tolerance(tolerance):g})"
        )
    return Difference(
        name,
        passed=fault is None,
        error=error,
        max_absolute=largest,
        max_relative=float(relative.max(initial=0)),
        cosine=cosine,
        nan=nan,
        inf=inf,
        channel_error=channel_error,
        metric=metric,
        agreement=agreement.METRICS[metric](out, ref) if metric and out.size else None,
        fault=fault,
    )


def _norm(array: np.ndarray) -> float:
    return float(np.linalg.norm(array.ravel()))


def _ratio(gap: Any, size: Any) -> float:
    return float(gap / size) if size else math.inf if gap else 0.0


def _error(gap: np.ndarray, ref: np.ndarray, dtype: np.dtype, fills: np.ndarray | None) -> float:
    """The relative L2 error, but for two kinds of output in which it would hide a wrong result."""
    error = _ratio(_norm(gap), _norm(ref))
    if dtype.kind in "biu":  # Labels and ids are equal or wrong. 8-bit values may also be pixels.
        unequal = _ratio(np.count_nonzero(gap), np.count_nonzero(gap + np.abs(ref)))
        return min(error, unequal) if dtype.itemsize == 1 and dtype.kind != "b" else unequal
    if fills is not None:
        return max(error, _ratio(_norm(gap[~fills]), _norm(ref[~fills])))
    return error
