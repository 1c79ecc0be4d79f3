"""Measures a group of small channels against their own size, for each sample.

A channel that is nearly always zero may sit at an edge, such as a ReLU's, which rounding can tip.
It then shows as much of that rounding as the large channels do, so their error is its slack.
"""

import itertools
import math

import numpy as np

from trtsmith.verification.blocks import Block, sum_along
from trtsmith.verification.limits import IDLE
from trtsmith.verification.scales import Scales, SmallChannels


class ChannelErrors:
    def __init__(self, group: SmallChannels, idle: np.ndarray | None, shape: tuple[int, ...]):
        self._group, self._size = group, math.prod(shape[1:])
        self._idle = np.zeros_like(group.members) if idle is None else idle
        # Sums of squares, but for the last: the largest square among the idle channels' gaps.
        self._gaps, self._refs, self._idle_gaps, self._idle_peak = np.zeros((4, shape[0]))

    @classmethod
    def of(cls, scales: Scales, shape: tuple[int, ...]) -> list["ChannelErrors"]:
        """Take the groups that an array of this shape has."""
        groups = itertools.zip_longest(scales.channels, scales.idle)
        return [cls(g, idle, shape) for g, idle in groups if shape[g.axis :][:1] == g.members.shape]

    def add(self, block: Block, gap: np.ndarray, gaps: np.ndarray, refs: np.ndarray) -> None:
        """Count one block. `gaps` and `refs` are the squares of the `gap` and of the reference."""
        axis, rows = self._group.axis, block[0]
        members, idle = self._group.members[block[axis]], self._idle[block[axis]]
        self._gaps[rows] += sum_along(gaps, 0, axis) @ members
        self._refs[rows] += sum_along(refs, 0, axis) @ members
        if idle.any():
            own = gap.compress(idle, axis).reshape(len(gap), -1)
            squares = own**2 * (own != own.round())  # Off by a whole number, it is another label.
            self._idle_gaps[rows] += squares.sum(1)
            self._idle_peak[rows] = np.maximum(self._idle_peak[rows], squares.max(1))

    def errors(self, all_gaps: np.ndarray) -> np.ndarray:
        """Return the relative errors. `all_gaps` sums the squares over every channel."""
        is_rounding = self._idle_peak <= IDLE**2 * (all_gaps - self._gaps) / self._size
        gaps = np.maximum(self._gaps - self._idle_gaps * is_rounding, 0)
        usual = self._group.size**2 * self._size * self._group.members.mean()
        return np.sqrt(gaps / np.maximum(self._refs, usual))
