"""Work on helper threads."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import TypeVar

T = TypeVar("T")


def start(pool: Executor, work: Callable[[], T]) -> "Future[T]":
    """Submit the work. Pools refuse it once the main thread has returned, so then do it here."""
    try:
        return pool.submit(work)
    except RuntimeError:
        done: Future[T] = Future()
    done.set_result(work())
    return done
