"""Work on helper threads."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, Future
from typing import TypeVar

T = TypeVar("T")

_this_thread = threading.local()


def start(pool: Executor, work: Callable[[], T]) -> "Future[T]":
    """Submit the work. Pools refuse it once the main thread has returned, so then do it here."""
    try:
        return pool.submit(contextvars.copy_context().run, work)
    except RuntimeError:
        done: Future[T] = Future()
    done.set_result(work())
    return done


@contextlib.contextmanager
def stopped_by(stop: threading.Event) -> Iterator[None]:
    """Let another thread end what this one does in the block, as Ctrl-C ends the main thread's."""
    _this_thread.stop = stop
    try:
        raise_if_stopped()
        yield
    finally:
        del _this_thread.stop


def raise_if_stopped() -> None:
    if hasattr(_this_thread, "stop") and _this_thread.stop.is_set():
        raise CancelledError
