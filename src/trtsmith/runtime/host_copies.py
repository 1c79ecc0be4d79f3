"""Copies host memory on several threads, as one is slower than the link to a GPU.

A share takes a tenth of a millisecond, so a helper does nothing but copy: with futures, or with
calls to the driver, the threads spend longer on handing each other the GIL.
"""

import collections
import contextlib
import ctypes
import os
import queue
import threading

LEAST_SHARE = 768 << 10
MOST_THREADS = min(8, os.cpu_count() or 1)

_Share = tuple[int, int, int]  # Target, source and size.


class _Copy:
    """The shares of one copy. Each helper holds a lock of its own while it takes some."""

    def __init__(self, shares: list[_Share]) -> None:
        self.left = collections.deque(shares)
        self.locks = [threading.Lock() for _ in shares[1:]]

    def work(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                ctypes.memmove(*self.left.popleft())

    def end(self) -> None:
        """Wait for the helpers that are at work. One that wakes later finds nothing to do."""
        self.left.clear()
        for lock in self.locks:
            with lock:
                pass


_requests = queue.SimpleQueue[tuple[_Copy, "threading.Lock"]]()
_helpers: list[threading.Thread] = []


def copy(target: int, source: int, size: int) -> None:
    step = -(-size // max(1, min(size // LEAST_SHARE, MOST_THREADS))) or 1
    job = _Copy([(target + at, source + at, min(step, size - at)) for at in range(0, size, step)])
    with contextlib.suppress(RuntimeError):  # No thread starts while Python exits.
        while len(_helpers) < len(job.locks):
            (helper := threading.Thread(target=_help, name="trtsmith-copy", daemon=True)).start()
            _helpers.append(helper)
    try:
        for lock in job.locks:
            _requests.put((job, lock))
        job.work()
        job.end()
    except BaseException:  # After Ctrl-C too, none may go on in memory that is about to be freed.
        job.end()
        raise


def _help() -> None:
    while True:
        job, lock = _requests.get()
        with lock:
            job.work()
