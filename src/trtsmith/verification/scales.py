"""The scales of an output, as the reference shows them. Errors are measured against these."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trtsmith.verification.blocks import blocks, ordinary, sum_along
from trtsmith.verification.limits import FAR, FLOOR, LEAST_VALUES, NEGLIGIBLE, SLACK

_LEAST_FILL = 5e3  # Masks are filled with -1e4 or beyond.


class SmallChannels(NamedTuple):
    axis: int
    members: np.ndarray
    size: float  # Their root mean square.


@dataclass(frozen=True)
class Scales:
    typical: float = 0.0  # The root mean square of an ordinary sample.
    nonzero: float = 0.0  # How many of its values are not zero.
    fill: float = math.inf  # Values from this size up stand for a mask.
    channels: Sequence[SmallChannels] = ()
    spread: float = 0.0  # Where rows share a large offset: their spread around it.
    nan_share: float = 0.0
    least_floor: float = FLOOR  # The share of `typical` that a sample's norm counts as, at least.
    idle: Sequence[np.ndarray] = ()  # For each of `channels`, those that are small for being zero.

    @classmethod
    def of(cls, references: Sequence[np.ndarray], first_channels: int = 1) -> "Scales":
        """Measure an output's values. They have their samples along axis 0."""
        references = [ref for ref in references if ref.size]
        if not references:
            return cls()
        floats = references[0].dtype.kind not in "biu"
        fill = min(map(_least_fill, references)) if floats else math.inf
        sizes, counts, spreads, nan = np.concatenate([_by_sample(r, fill) for r in references], 1)
        if not (lively := sizes > 0).any():
            return cls(fill=fill, nan_share=float(nan.mean()))
        typical, spread = (float(np.median(each[lively])) for each in (sizes, spreads))
        rows = references[0].ndim <= first_channels + 2 and references[0].shape[-1] >= LEAST_VALUES
        # A smaller offset hides no more than a part's slack allows anyway.
        offset = floats and rows and references[0].ndim > 1 and typical > SLACK * spread
        groups = list(_small_channels(references, first_channels, fill)) if floats else []
        return cls(
            typical,
            float(np.median(counts[lively])),
            fill,
            [group for group, _ in groups],
            max(spread, FLOOR * typical) if offset else 0.0,
            float(nan.mean()),
            idle=[idle for _, idle in groups],
        )


def _by_sample(ref: np.ndarray, fill: float) -> np.ndarray:
    """Return each sample's size, count of values, spread within its rows, and share of NaN."""
    sums = np.zeros((4, len(ref)))
    for block in blocks(ref.shape):
        values = ordinary(ref[block], fill)
        centred = values - values.mean(-1, keepdims=True)
        for row, each in enumerate((values**2, values != 0, centred**2, ref[block] != ref[block])):
            sums[row, block[0]] += sum_along(each, 0)
    count = ref[0].size
    return np.stack([np.sqrt(sums[0] / count), sums[1], np.sqrt(sums[2] / count), sums[3] / count])


def _least_fill(ref: np.ndarray) -> float:
    """Find huge values far apart from all others, as masked logits are."""

    def sizes() -> Iterator[np.ndarray]:
        return (np.abs(ordinary(ref[block], math.inf)) for block in blocks(ref.shape))

    if (peak := max(each.max() for each in sizes())) < _LEAST_FILL:
        return math.inf
    least = min(each.min(initial=peak, where=each > peak / FAR) for each in sizes())
    rest = max(each.max(initial=0, where=each <= peak / FAR) for each in sizes())
    return float(least) if 0 < rest < least / FAR else math.inf


def channel_axes(shape: tuple[int, ...], first: int) -> list[int]:
    """List the axes that usually hold channels, the likelier first."""
    axes = {first, len(shape) - 1} if len(shape) > first and all(shape) else set()
    return sorted(axes, key=shape.__getitem__)


def _small_channels(
    references: Sequence[np.ndarray], first: int, fill: float
) -> Iterator[tuple[SmallChannels, np.ndarray]]:
    """Yield groups of ever smaller channels, such as scores beside boxes, and which are idle."""
    alike: dict[tuple[int, int], list[np.ndarray]] = {}
    for ref in references:
        for axis in range(first, ref.ndim):
            alike.setdefault((axis, ref.shape[axis]), []).append(ref)
    for (axis, _), refs in alike.items():
        # With two more axes, this one may be a side of an image, whose margins fade.
        maybe_a_side = refs[0].ndim > first + 2 and axis != channel_axes(refs[0].shape, first)[0]
        yield from _groups(refs, axis, fill, maybe_a_side)


def _groups(
    references: Sequence[np.ndarray], axis: int, fill: float, needs_gap: bool
) -> Iterator[tuple[SmallChannels, np.ndarray]]:
    """Yield the groups along one axis. A channel counts as small only if its spread is small too.

    That tells a channel on another scale from one that happens to be near zero on these samples.
    A channel is idle if it is mostly zero, and its other values do not show a small scale.
    """
    sums = np.zeros((3, length := references[0].shape[axis]))
    for ref in references:
        for block in blocks(ref.shape):
            values = ordinary(ref[block], fill)
            sums[:, block[axis]] += [sum_along(v, axis) for v in (values, values**2, values != 0)]
    (mean, power), nonzero = sums[:2] / sum(ref.size // length for ref in references), sums[2]
    spread = np.maximum(power - mean**2, 0)
    liveliest = (np.moveaxis(ref, axis, 0)[int(spread.argmax())] for ref in references)
    some = np.concatenate([each.flat[:: 1 + each.size // 1021] for each in liveliest])
    if len(np.unique(some.astype(np.float64))) < LEAST_VALUES:
        return
    floor = NEGLIGIBLE**2 * min(1.0, power.mean())
    shows_its_scale = (nonzero >= LEAST_VALUES) & (sums[1] < nonzero * spread.mean() / FAR**2)
    idle = (nonzero < nonzero.max() / 2) & ~shows_its_scale
    members = np.ones(length, bool)
    while True:
        limits = power[members].mean() / FAR**2, spread[members].mean() / FAR**2
        members = members & (power < limits[0]) & (spread < limits[1])
        if not members.any():
            return
        if needs_gap and not floor < power[members].max() < power[~members].min() / FAR:
            return
        yield (
            SmallChannels(axis, members, math.sqrt(max(power[members].mean(), floor))),
            members & idle,
        )
