"""Device buffers, and pinned host arrays that go back to a pool when they are dropped."""

import collections
import math
import sys
import threading
import weakref
from typing import Any

import numpy as np

from trtsmith.core.tensors import Shape
from trtsmith.runtime import host_copies, stalls
from trtsmith.runtime.cuda import Context, check, driver, primary_context

IDLE_LIMIT = 1 << 30  # Pinned memory kept for reuse.
LENT_LIMIT = 2 << 30  # Pinned memory in use, beyond which results are copied out of it.
_WORTH_LENDING = 256 << 10  # Smaller results are copied, and so hold no pinned memory.


def byte_size(shape: Shape, dtype: Any) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


def bucket(size: int) -> int:
    """Round up by at most a quarter, so that nearby sizes share their buffers."""
    step = max(4096, 1 << max(size.bit_length() - 3, 0))
    return max(1, -(-size // step)) * step


def free_bytes() -> int:
    """Of the current GPU."""
    status, free, _ = driver.cuMemGetInfo()
    check((status,))
    return free


class DeviceBuffer:
    address = size = 0

    def resize(self, size: int) -> None:
        """Replace the memory, which no work may be using."""
        self.free()
        self.address, self.size = int(check(driver.cuMemAlloc(size))), size

    def free(self) -> None:
        address, self.address, self.size = self.address, 0, 0
        if address:
            check(driver.cuMemFree(address))


class OwnedBuffer(DeviceBuffer):
    """Device memory that is freed when the last reference to it goes."""

    def __init__(self, gpu: int, size: int) -> None:
        self.resize(size)
        weakref.finalize(self, _free, primary_context(gpu), self.address).atexit = False


def _free(context: Context, address: int) -> None:
    with context:
        check(driver.cuMemFree(address))


class _Loan:
    """The owner of a pinned block's NumPy views. When the last is gone, the block returns."""

    def __init__(self, pool: "PinnedPool", address: int, size: int) -> None:
        self._pool, self._block = pool, (address, size)
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1"}

    def __del__(self) -> None:
        self._pool.give_back(self._block)


class PinnedPool:
    _exiting = staticmethod(sys.is_finalizing)  # Module globals may be gone by then.

    def __init__(self, context: Context) -> None:
        self.context = context
        self._lock = threading.Lock()
        self._returned: collections.deque[tuple[int, int]] = collections.deque()
        self._idle: dict[int, list[int]] = {}  # Addresses by size, the latest size last.
        self._closed = self._told = False
        self.lent = 0

    def take(self, shape: Shape, dtype: np.dtype) -> tuple[np.ndarray, int]:
        """Lend an uninitialised array, with its address."""
        size = bucket(math.prod(shape) * dtype.itemsize)
        with self._lock:
            self._collect()
            if not (block := self._reused(size)):
                with self.context:
                    self._release(keep=IDLE_LIMIT)
                    block = int(check(driver.cuMemHostAlloc(size, 0))), size
            self.lent += block[1]
        return np.ndarray(shape, dtype, np.asarray(_Loan(self, *block))), block[0]

    def hand_over(self, array: np.ndarray) -> np.ndarray:
        """Return a result that lies in this pool, or a copy of it if it should not stay here."""
        if array.nbytes >= _WORTH_LENDING:
            if self.lent <= LENT_LIMIT:
                return array
            if not self._told:
                self._told = True
                stalls.tell_of_copying(LENT_LIMIT)
        return array.copy()

    def give_back(self, block: tuple[int, int]) -> None:
        # The garbage collector can call this at any point, so it takes no lock.
        if not self._closed:
            self._returned.append(block)
        elif not self._exiting():
            with self.context:
                check(driver.cuMemFreeHost(block[0]))

    def _collect(self) -> None:
        while self._returned:
            address, size = self._returned.popleft()
            self._idle[size] = self._idle.pop(size, [])
            self._idle[size].append(address)
            self.lent -= size

    def _reused(self, least: int) -> tuple[int, int] | None:
        size = least
        while size <= 2 * least:
            if addresses := self._idle.get(size):
                return addresses.pop(), size
            size = bucket(size + 1)
        return None

    def _release(self, keep: int) -> None:
        held = sum(size * len(addresses) for size, addresses in self._idle.items())
        for size, addresses in self._idle.items():
            while addresses and held > keep:
                check(driver.cuMemFreeHost(addresses.pop()))
                held -= size

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._collect()
            self._release(keep=0)


def is_pinned(array: np.ndarray) -> bool:
    """Ask the driver, which knows only memory that is pinned."""
    return array.flags.c_contiguous and not driver.cuMemHostGetFlags(array.ctypes.data)[0]


def upload(array: np.ndarray, staged: np.ndarray, address: int, target: int, stream: Any) -> None:
    """Copy through the pinned array `staged`, which lies at `address`.

    A large array goes in parts, so that one is on the link while the next is staged.
    """

    def send(start: int, size: int) -> None:
        check(driver.cuMemcpyHtoDAsync(target + start, address + start, size, stream))

    if array.nbytes < 2 * host_copies.LEAST_SHARE or not array.flags.c_contiguous:
        np.copyto(staged, array)
        send(0, array.nbytes)
    else:
        host_copies.copy(address, array.ctypes.data, array.nbytes, send)
