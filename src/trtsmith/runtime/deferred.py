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


class Staged(Deferred):
    """Arrays of one shape in pinned memory, which stand for their join along axis 0."""

    def __init__(self, parts: Sequence[tuple[np.ndarray, int]]) -> None:
        """Each is an array with its address."""
        self.parts, (first, _) = parts, parts[0]
        self.shape, self.dtype = (len(parts) * len(first), *first.shape[1:]), first.dtype

    @classmethod
    def of(cls, array: "np.ndarray | Staged", pool: PinnedPool) -> "Staged":
        if isinstance(array, Staged):
            return array
        part = pool.take(array.shape, array.dtype)
        np.copyto(part[0], array)
        return cls([part])

    def copy(self) -> "Staged":
        return self  # Nothing writes to it.

    def write(self, target: int, stream: Any, spare: Callable[[int], int]) -> Any:
        for index, (array, address) in enumerate(self.parts):
            at = target + index * array.nbytes
            check(driver.cuMemcpyHtoDAsync(at, address, array.nbytes, stream))
        return self
