"""Outputs that stay on the GPU, as the inputs of a later call."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trtsmith.core.tensors import Shape, TensorSpec
from trtsmith.runtime.cuda import check, driver
from trtsmith.runtime.deferred import Deferred
from trtsmith.runtime.memory import DeviceBuffer, PinnedPool, bucket, byte_size
from trtsmith.runtime.stream_worker import StreamWorker, fetch


class ResidentPool:
    """Their memory. Only one worker's calls use it, in turn, so a block is reused at once."""

    def __init__(
        self, worker: StreamWorker, pinned: PinnedPool, blocks: list[DeviceBuffer]
    ) -> None:
        """All that it takes is added to `blocks`, which the engine frees as it closes."""
        self.worker, self.pinned, self._blocks = worker, pinned, blocks
        self._idle = collections.defaultdict[int, list[int]](list)  # By size, their addresses.

    def empty(self, spec: TensorSpec, shape: Shape) -> tuple["Resident", int]:
        """Return a new one, and its address. Hold the worker's lock."""
        idle = self._idle[size := bucket(byte_size(shape, spec.dtype))]
        if not idle:
            self._blocks.append(block := DeviceBuffer())
            block.resize(size)
            idle.append(block.address)
        made = Resident(self, spec, shape, idle)
        return made, made.address


class _Rows(Deferred):
    def __init__(self, pieces: Sequence["Resident"], rows: int) -> None:
        self._pieces, self.shape, self.dtype = pieces, (rows, *pieces[0].shape[1:]), pieces[0].dtype

    def write(self, target: int, stream: Any, spare: Callable[[int], int]) -> None:
        end = target + byte_size(self.shape, self.dtype)
        for piece in self._pieces:
            piece.write(target, stream, spare)
            target += byte_size(piece.shape, self.dtype)
        if target < end:
            check(driver.cuMemsetD8Async(target, 0, end - target, stream))


def joined(pieces: Sequence[Any], rows: int) -> Any:
    """Join outputs along their first axis, wherever they are, and fill up with rows of zeros."""
    if len(pieces[0]) == rows:
        return pieces[0]
    if isinstance(pieces[0], Resident):
        return _Rows(pieces, rows)
    spare = np.zeros((rows - sum(map(len, pieces)), *pieces[0].shape[1:]), pieces[0].dtype)
    return np.concatenate([*pieces, spare])


class Resident(Deferred):
    def __init__(self, pool: ResidentPool, spec: TensorSpec, shape: Shape, idle: list[int]) -> None:
        self._pool, self._spec, self._idle, self.address = pool, spec, idle, idle.pop()
        self.shape, self.dtype = tuple(shape), np.dtype(spec.dtype)

    def write(self, target: int, stream: Any, spare: Callable[[int], int]) -> None:
        if size := byte_size(self.shape, self.dtype):
            check(driver.cuMemcpyDtoDAsync(target, self.address, size, stream))

    def read(self, source: int, stream: Any) -> None:
        if size := byte_size(self.shape, self.dtype):
            check(driver.cuMemcpyDtoDAsync(self.address, source, size, stream))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        worker, pinned = self._pool.worker, self._pool.pinned
        with worker.lock, pinned.context:
            worker.check_open()
            worker.begin(worker.stream)
            arrays = fetch([(self._spec, self.shape, self.address)], worker.stream, pinned)
        return np.asarray(arrays[self._spec.name], dtype)

    def __del__(self) -> None:
        self._idle.append(self.address)  # The garbage collector may call this, so it takes no lock.
