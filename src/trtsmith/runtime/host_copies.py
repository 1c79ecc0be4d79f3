"""Copies host memory on several threads, as one is slower than the link to a GPU.

Waking the helpers takes as long as copying several megabytes, so they are woken once for each
array. They do nothing but copy: with futures, or with calls to the driver, the threads spend longer
on handing each other the GIL.
"""

import collections
import contextlib
import ctypes
import queue
import threading
from collections.abc import Callable

from trtsmith.core.resources import usable_cores

LEAST_SHARE = 1 << 20
MOST_SHARE = 2 << 20
LEAST_PART = 8 << 20
MOST_THREADS = min(16, usable_cores())


class _Copy:
    """The shares of one copy. Each helper holds a lock of its own while it takes some."""

    def __init__(self, target: int, source: int, size: int) -> None:
        threads = max(1, min(size // LEAST_SHARE, MOST_THREADS))
        self._target, self._source, self._size = target, source, size
        self._step = min(-(-size // threads), MOST_SHARE) or 1
        self._left = collections.deque(range(0, size, self._step))
        self._done = bytearray(len(self._left) + 1)  # The last is never set.
        self.locks = [threading.Lock() for _ in range(threads - 1)]

    def take_share(self) -> bool:
        try:
            at = self._left.popleft()
        except IndexError:
            return False
        ctypes.memmove(self._target + at, self._source + at, min(self._step, self._size - at))
        self._done[at // self._step] = True
        return True

    def arrived(self) -> int:
        """Return how many bytes from the start have been copied, with no gap."""
        return min(self._done.index(False) * self._step, self._size)

    def end(self) -> None:
        """Wait for the helpers that are at work. One that wakes later finds nothing to do."""
        self._left.clear()
        for lock in self.locks:
            with lock:
                pass


_requests = queue.SimpleQueue[tuple[_Copy, "threading.Lock"]]()
_helpers: list[threading.Thread] = []


def copy(target: int, source: int, size: int, send: Callable[[int, int], object]) -> None:
    """Copy, and call `send` on this thread with the start and size of each part that is there."""
    job, sent = _Copy(target, source, size), 0
    with contextlib.suppress(RuntimeError):  # No thread starts while Python exits.
        while len(_helpers) < len(job.locks):
            (helper := threading.Thread(target=_help, name="trtsmith-copy", daemon=True)).start()
            _helpers.append(helper)
    try:
        for lock in job.locks:
            _requests.put((job, lock))
        while job.take_share():
            if (part := job.arrived() - sent) >= LEAST_PART:
                send(sent, part)
                sent += part
        job.end()
    except BaseException:  # After Ctrl-C too, none may go on in memory that is about to be freed.
        job.end()
        raise
    if sent < size:
        send(sent, size - sent)


def _help() -> None:
    while True:
        job, lock = _requests.get()
        with lock:
            while job.take_share():
                pass
