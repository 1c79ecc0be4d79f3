"""Inputs that are made on the GPU, straight in the engine's own buffer."""

import abc
import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from trtsmith.core.tensors import Shape
from trtsmith.runtime.cuda import Context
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
