"""Gets contexts ready where no call has to wait for them: at the start, or beside the calls.

TensorRT-RTX compiles a shape's kernels in its context's first run, so each is run once on zeros.
Each context is used by one thread at a time, as TensorRT asks.
"""

import contextlib
import itertools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence

from trtsmith.core import threads
from trtsmith.core.progress import advance
from trtsmith.core.side_by_side import side_by_side
from trtsmith.errors import ExecutionError, UnavailableError
from trtsmith.runtime.cuda import Context
from trtsmith.runtime.loaded_plan import Key, LoadedPlan
from trtsmith.runtime.stream_worker import StreamWorker

log = logging.getLogger(__name__)

_AT_ONCE = 3  # Each new shape holds scratch memory of its own while it compiles.


def _at_once(plan: LoadedPlan) -> int:
    return _AT_ONCE if plan.trt.compiles_side_by_side else 1


def keep_ready(workers: Sequence[StreamWorker], keys: Sequence[Key], cuda: Context) -> None:
    """Give every worker a context and a graph for each key, which are never evicted."""
    count, done = len(workers), itertools.count(1)

    def run_first(share: Callable[[int], Sequence[Key]]) -> None:
        def on_worker(index: int) -> None:
            with (worker := workers[index]).lock, cuda:
                for key in share(index):
                    threads.raise_if_stopped()
                    worker.kept.add(key)
                    worker.run_on_zeros(worker.context_for(key))
                    advance(log, next(done), count * len(keys))

        side_by_side(on_worker, range(count), _at_once(workers[0].plan))

    with workers[0].plan.compiling():
        run_first(lambda index: keys[index::count])  # Each key is compiled by just one worker.
        run_first(lambda index: [key for key in keys if key not in workers[index].kept])
    for worker in workers:  # A graph holds the buffers' addresses, which no longer change.
        with worker.lock, cuda:
            for key in keys:
                worker.run_on_zeros(worker.context_for(key))


class SideCompiler:
    """Compiles a new shape on a spare worker, so that calls go on meanwhile on the usual one."""

    def __init__(self, plan: LoadedPlan, cuda: Context) -> None:
        self._plan, self._cuda = plan, cuda
        self._loading_thread, self._shared = threading.get_ident(), False
        self._turns = threading.Semaphore(_at_once(plan))
        self._spares: list[StreamWorker] = []  # The idle ones, which hold no device memory.
        self._underway: dict[Key, threading.Lock] = {}

    def note_caller(self) -> None:
        """Notice a second thread. Until there is one, a shape compiles in the call itself."""
        if threading.get_ident() != self._loading_thread:
            self._shared = True

    def prepare(self, worker: StreamWorker, key: Key) -> None:
        """Give the worker a context that has run, if the key is new to it. Do not hold its lock."""
        if not self._shared or key in worker.met or not self._plan.trt.compiles_at_run_time:
            return
        try:
            with self._underway.setdefault(key, threading.Lock()), self._turns, self._cuda:
                if key not in worker.met:
                    with self._plan.compiling(key):
                        self._compile(worker, key)
        except (UnavailableError, ExecutionError) as error:  # The call itself may yet succeed.
            log.info("A new shape is compiled while other threads wait, because: %s", str(error))
        finally:
            self._underway.pop(key, None)

    def _compile(self, worker: StreamWorker, key: Key) -> None:
        with worker.lock:
            worker.check_open()
            profile = self._plan.profile_for(key)
            execution = worker.make_room(profile)
        with self._spare() as spare, contextlib.ExitStack() as on_failure:
            if execution is not None:
                spare.give_scratch(execution)
            context = spare.bind(key, profile, execution)
            on_failure.callback(context.close)
            spare.run_on_zeros(context)
            with worker.lock:
                worker.adopt(context)
                on_failure.pop_all()

    @contextlib.contextmanager
    def _spare(self) -> Iterator[StreamWorker]:
        """Lend a worker. Its stream is kept, to outlive the contexts that have run on it."""
        try:
            spare = self._spares.pop()
        except IndexError:
            spare = StreamWorker(self._plan, cached_shapes=0)
        try:
            yield spare
        finally:
            try:
                spare.free_memory()
            finally:
                self._spares.append(spare)

    def close(self) -> None:
        """Wait for the shapes that are being compiled. Close the usual workers first."""
        with contextlib.ExitStack() as turns:
            for _ in range(_at_once(self._plan)):
                turns.enter_context(self._turns)
            while self._spares:
                self._spares.pop().close()
