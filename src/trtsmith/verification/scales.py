"""Parts of an output that are so much smaller than the rest that the overall error hides them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

LEAST_VALUES = 8  # A channel's scale cannot be told from fewer.
_WEAKER = 20
_LEAST_FILL = 5e3  # Masks are filled with -1e4 or beyond.


def fill_values(ref: np.ndarray) -> np.ndarray | None:
    """Where the output holds huge values far apart from all others, as masked logits do."""
    sizes = np.abs(ref)
    peak = sizes.max(initial=0)
    if peak < _LEAST_FILL:
        return None
    huge = sizes > peak / 10
    return huge if 0 < sizes.max(initial=0, where=~huge) < sizes[huge].min() / _WEAKER else None


class SmallChannels(NamedTuple):
    axis: int
    members: np.ndarray
    size: float  # Their root mean square.

    def error(self, gap: np.ndarray) -> float:
        if gap.ndim <= self.axis or gap.shape[self.axis] != len(self.members) or not gap.size:
            return 0.0
        return math.sqrt(np.mean(gap.compress(self.members, self.axis) ** 2)) / self.size


def small_channels(references: Sequence[np.ndarray]) -> list[SmallChannels]:
    """Groups of ever smaller channels, such as scores beside boxes, from an output's values."""
    alike: dict[tuple[int, int], list[np.ndarray]] = {}
    for ref in references:
        for axis in channel_axes(ref):
            alike.setdefault((axis, ref.shape[axis]), []).append(ref)
    return [group for (axis, _), refs in alike.items() for group in _groups(refs, axis)]


def channel_axes(ref: np.ndarray) -> set[int]:
    if ref.ndim < 2 or not ref.size or ref.dtype.kind in "biu":
        return set()
    axes = {1, ref.ndim - 1}
    # With four axes or more, one of the two is a side of an image.
    return axes if ref.ndim < 4 else {min(axes, key=lambda axis: ref.shape[axis])}


def _groups(references: Sequence[np.ndarray], axis: int) -> Iterator[SmallChannels]:
    """A channel counts as small only if its spread is small too.

    That tells a channel on another scale from one that happens to be near zero on these samples.
    """
    count, sums = 0, np.zeros((2, references[0].shape[axis]))
    for ref in references:
        values = np.nan_to_num(
            np.moveaxis(ref, axis, 0).astype(np.float64), nan=0, posinf=0, neginf=0
        )
        values = values.reshape(len(values), -1)
        if (fills := fill_values(values)) is not None:
            values[fills] = 0
        count += values.shape[1]
        sums += values.sum(1), (values**2).sum(1)
    mean, power = sums / count
    spread = np.maximum(power - mean**2, 0)
    liveliest = (ref.take(int(spread.argmax()), axis).ravel() for ref in references)
    if len(np.unique(np.concatenate(list(liveliest)).astype(np.float64))) < LEAST_VALUES:
        return
    floor = 1e-6 * min(1.0, power.mean())  # Dead channels are not held to their own scale.
    members = np.ones(len(power), bool)
    while True:
        limits = power[members].mean() / _WEAKER**2, spread[members].mean() / _WEAKER**2
        members = members & (power < limits[0]) & (spread < limits[1])
        if not members.any():
            return
        yield SmallChannels(axis, members, math.sqrt(max(power[members].mean(), floor)))
