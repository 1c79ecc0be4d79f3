"""Runs work that waits on child processes side by side, and stops all of it at once."""

import concurrent.futures
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from trtsmith.core import threads
from trtsmith.core.resources import free_memory, usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST = 16
_PROCESS_BYTES = 1536 << 20  # What a process takes once it has loaded TensorRT and CUDA.


def room_for(bytes_each: int) -> int:
    """Return how many TensorRT processes may work at once: one a core, in half the free memory."""
    fitting = free_memory() // 2 // (_PROCESS_BYTES + bytes_each)
    return max(1, min(usable_cores(), fitting, _MOST))


def side_by_side(
    work: Callable[[Item], Result], items: Iterable[Item], width: int, deadline: float | None = None
) -> list[Result]:
    """Return the result for each item, working on `width` of them at a time.

    At the `deadline`, a value of `time.monotonic`, `TimeoutError` is raised. That, an item's error
    and Ctrl-C all end the child processes that the items wait on.
    """
    stopped = threading.Event()

    def work_on(item: Item) -> Result:
        with threads.stopped_by(stopped):
            return work(item)

    with concurrent.futures.ThreadPoolExecutor(width) as pool:
        try:
            started = [threads.start(pool, functools.partial(work_on, item)) for item in items]
            while deadline is None or time.monotonic() < deadline:
                threads.raise_if_stopped()  # This may itself be an item's work.
                done, running = concurrent.futures.wait(started, 0.1)
                results = [each.result() for each in started if each in done]
                if not running:
                    return results
            raise TimeoutError
        finally:
            stopped.set()


@contextlib.contextmanager
def meanwhile(work: Callable[[], object]) -> Iterator[None]:
    """Do work that only saves time later, until the block ends. What becomes of it is dropped."""
    stopped = threading.Event()

    def work_on() -> None:
        with contextlib.suppress(Exception), threads.stopped_by(stopped):
            work()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        try:
            threads.start(pool, work_on)
            yield
        finally:
            stopped.set()
