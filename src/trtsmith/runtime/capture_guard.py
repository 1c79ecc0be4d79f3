"""Keeps the capture of a CUDA graph apart from the compiling of kernels.

Compiling may synchronise the device, which fails while any thread of the process captures a graph.
"""

import contextlib
import threading
from collections.abc import Iterator


class CaptureGuard:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # While it is held, no thread starts to compile.
        self._compiling = 0  # How many blocks may be compiling.

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        with self._lock:
            self._compiling += 1
        try:
            yield
        finally:
            with self._lock:
                self._compiling -= 1

    @contextlib.contextmanager
    def quiet(self, wait: bool = False) -> Iterator[bool]:
        """Tell whether no thread compiles until the block ends. It may `wait` for another such."""
        held = self._lock.acquire(blocking=wait)
        try:
            yield held and not self._compiling
        finally:
            if held:
                self._lock.release()


OF_THE_PROCESS = CaptureGuard()
