"""Inputs that write themselves, straight into the engine's own buffer."""

import abc
import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtsmith.core.tensors import Shape
from trtsmith.runtime.cuda import Context, check, driver
from trtsmith.runtime.memory import PinnedPool


class Card(NamedTuple):
    """An engine's GPU, for those who prepare its inputs."""

    number: int
    context: Context
    pinned: PinnedPool
    idle: collections.deque[Any]  # Video decoders, which end with the engine.


class Deferred(abc.ABC):
    """Stands for an array of the input's own type."""

    shape: Shape
    dtype: np.dtype

    @abc.abstractmethod
    def write(self, target: int, stream: Any, spare: Callable[[int], int]) -> Any:
        """Queue the work that fills `target`, and return what must live until that has ended.

        `spare` gives the address of so many bytes on the GPU, for this call alone.
        """

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]


class Joined(Deferred):
    """Arrays of one shape, joined along axis 0 in pinned memory that nothing else writes to."""

    def __init__(self, rows: Sequence[np.ndarray], pool: PinnedPool) -> None:
        self.shape, self.dtype = (len(rows) * len(rows[0]), *rows[0].shape[1:]), rows[0].dtype
        self._array, self._address = pool.take(self.shape, self.dtype)
        np.concatenate(rows, out=self._array)

    def write(self, target: int, stream: Any, spare: Callable[[int], int]) -> Any:
        if size := self._array.nbytes:
            check(driver.cuMemcpyHtoDAsync(target, self._address, size, stream))
        return self
