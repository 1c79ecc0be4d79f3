"""How far one output is from its reference."""

import math
from dataclasses import dataclass

import numpy as np

from trtsmith.measure import agreement

_WEAKER = 20  # A channel this many times smaller than the whole is on a scale of its own.
_LEAST_VALUES = 8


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


def channel_tolerance(tolerance: float) -> float:
    """Small channels are noisier, so they get some slack, but never enough to be ruined."""
    return min(5 * tolerance, max(tolerance, 0.25))


def compare(
    name: str,
    output: np.ndarray | None,
    reference: np.ndarray,
    tolerance: float,
    metric: str | None = None,
) -> Difference:
    if output is None:
        return Difference(name, False, fault="the output is missing")
    if output.shape != reference.shape:
        return Difference(name, False, fault=f"its shape is {output.shape}, not {reference.shape}")
    with np.errstate(all="ignore"):
        out, ref = np.array(output, np.float64, ndmin=1), np.array(reference, np.float64, ndmin=1)
        nan, inf = int(np.isnan(out).sum()), int(np.isinf(out).sum())
        special = ~(np.isfinite(out) & np.isfinite(ref))
        if not np.array_equal(out[special], ref[special], equal_nan=True):
            words = f"it has {nan} NaN and {inf} Inf, which differ from the source's"
            return Difference(name, False, nan=nan, inf=inf, fault=words)
        out[special] = ref[special] = 0
        gap = np.abs(out - ref)
        error = _ratio(_norm(gap), _norm(ref))
        relative = np.divide(gap, np.abs(ref), out=np.zeros_like(gap), where=ref != 0)
        norms = _norm(out) * _norm(ref)
        cosine = float(np.vdot(out, ref)) / norms if norms else float(error == 0)
        channel_error = _small_channel_error(gap, ref)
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
        max_absolute=float(gap.max(initial=0)),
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


def _ratio(gap: float, size: float) -> float:
    return gap / size if size else math.inf if gap else 0.0


def _small_channel_error(gap: np.ndarray, ref: np.ndarray) -> float:
    """Scores beside pixel coordinates can be ruined without moving the overall error."""
    if ref.ndim < 2 or not ref.size:
        return 0.0
    axes = {1, ref.ndim - 1}
    if ref.ndim > 3:  # One of the two is a side of an image.
        axes = {min(axes, key=lambda axis: ref.shape[axis])}
    return max(_error_by_scale(gap, ref, axis) for axis in axes)


def _error_by_scale(gap: np.ndarray, ref: np.ndarray, axis: int) -> float:
    """The worst error among ever smaller groups of channels.

    A channel counts as small only if its spread is small too. That tells a channel on another
    scale from one that happens to be near zero on these samples.
    """
    others = tuple(other for other in range(ref.ndim) if other != axis)
    power, spread, noise = (ref**2).mean(others), ref.var(others), (gap**2).mean(others)
    if len(np.unique(ref.take(int(spread.argmax()), axis))) < _LEAST_VALUES:
        return 0.0
    floor = 1e-6 * min(1.0, power.mean())  # Dead channels are not held to their own scale.
    worst = 0.0
    while True:
        small = (power < power.mean() / _WEAKER**2) & (spread < spread.mean() / _WEAKER**2)
        if not small.any():
            return worst
        power, spread, noise = power[small], spread[small], noise[small]
        worst = max(worst, math.sqrt(noise.mean() / max(power.mean(), floor)))
