"""Reading ahead on threads, in order and in bounded memory."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from trtsmith.core import threads
from trtsmith.core.resources import usable_cores

T = TypeVar("T")

WORKERS = min(16, usable_cores())
_END: Any = object()


def in_order(
    jobs: Iterable[Callable[[], T]], workers: int = WORKERS, ahead: int = 2 * WORKERS
) -> Generator[T, None, None]:
    """Yield each job's result. A job's error is raised in its turn, after all results before it."""
    pool, waiting = ThreadPoolExecutor(workers, "trtsmith-read"), iter(jobs)
    started: collections.deque[Future[T]] = collections.deque()
    try:
        while True:
            more = itertools.islice(waiting, ahead + 1 - len(started))
            started.extend(threads.start(pool, job) for job in more)
            if not started:
                return
            yield started.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def read_ahead(items: Generator[T, None, None], ahead: int) -> Generator[T, None, None]:
    """Run a generator on a thread of its own, which keeps so many items ready."""
    jobs = itertools.repeat(functools.partial(next, items, _END))
    with contextlib.closing(items), contextlib.closing(in_order(jobs, 1, ahead)) as ready:
        yield from itertools.takewhile(lambda item: item is not _END, ready)
