"""Runs engines in turn, again and again, on state that stays in their own memory."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trtsmith.core.arrays import Arrays, conform
from trtsmith.core.tensors import TensorSpec
from trtsmith.runtime import memory
from trtsmith.runtime.cuda import check, driver
from trtsmith.runtime.deferred import Deferred
from trtsmith.runtime.resident import ResidentPool
from trtsmith.runtime.runner import Repetition
from trtsmith.runtime.stream_worker import StreamWorker

_AHEAD = 2  # Runs that are queued behind a look at the state, so the GPU has work during it.


def repeat(
    pools: Sequence[ResidentPool], inputs: Mapping[str, Any], how: Repetition
) -> dict[str, Any]:
    """Each pool stands for an engine with fixed shapes. All work goes to the last one's stream."""
    workers, stream = [each.worker for each in pools], pools[-1].worker.stream
    with contextlib.ExitStack() as stack:
        stack.enter_context(pools[-1].pinned.context)
        for worker in workers:
            stack.enter_context(worker.lock)
        turns = _Turns(workers, how.feeds, pools[-1])
        for worker in workers:
            worker.begin(stream)
        try:
            turns.fill(inputs)
            return _until_done(turns, how)
        except BaseException:
            workers[-1].drain()
            raise
        finally:
            for worker in workers:
                worker.end(stream)


def _until_done(turns: "_Turns", how: Repetition) -> dict[str, Any]:
    every = how.every if how.until else how.times
    while True:
        look = min((turns.count // every + 1) * every, how.times)
        turns.run_to(look)
        seen = turns.fetch(how.fetched)
        if how.until is None:
            kept = turns.keep([name for name in how.feeds if name not in how.fetched])
            return kept | seen()
        turns.run_to(min(look + min(_AHEAD, every - 1), how.times - 1))
        if how.until(state := seen()) or look == how.times:
            return state


class _Turns:
    """A fed input and its output swap their buffers after each run, so nothing is copied.

    That makes two CUDA graphs for each engine. A cache that is updated in place has one buffer.
    """

    def __init__(
        self, workers: Sequence[StreamWorker], feeds: Mapping[str, str], pool: ResidentPool
    ) -> None:
        self._pool, self._stream, self.count = pool, pool.worker.stream, 0
        self._specs, self._held = dict[str, TensorSpec](), list[Any]()
        even, contexts, made = dict[str, int](), [], set[str]()
        for worker in workers:
            plan = worker.plan
            context = worker.context_for(tuple(_shape(spec) for spec in plan.inputs))
            names = [spec.name for spec in plan.inputs + plan.outputs]
            even |= zip(names, worker.buffers(context), strict=True)
            self._specs |= {spec.name: spec for spec in plan.inputs if spec.name not in made}
            made.update(spec.name for spec in plan.outputs)
            contexts.append((context, names))
        odd = even | {a: even[b] for pair in feeds.items() for a, b in (pair, pair[::-1])}
        self._addresses = even, odd
        self._launches = [
            [(context, tuple(at[name] for name in names)) for context, names in contexts]
            for at in self._addresses
        ]

    def fill(self, inputs: Mapping[str, Any]) -> None:
        stream = self._stream
        for name, spec in self._specs.items():
            target, array = self._addresses[0][name], inputs.get(name)
            if array is None:
                size = memory.byte_size(_shape(spec), spec.dtype)
                check(driver.cuMemsetD8Async(target, 0, size, stream))
                continue
            assert tuple(array.shape) == spec.shape, name
            if isinstance(array, Deferred) and array.dtype == spec.dtype:
                self._held.append(array.write(target, stream, self._pool.worker.spare))
            else:
                array = conform(spec, np.asarray(array))
                staged, address = self._pool.pinned.take(array.shape, array.dtype)
                self._held.append(staged)
                memory.upload(array, staged, address, target, stream)

    def run_to(self, count: int) -> None:
        while self.count < count:
            for context, addresses in self._launches[self.count % 2]:
                context.launch(addresses, self._stream)
            self.count += 1

    def fetch(self, names: Sequence[str]) -> Callable[[], Arrays]:
        """Queue the copies of these inputs as they now are. Return what waits for them."""
        arrays, event = {}, self._pool.worker.uploaded
        for name in names:
            spec, source = self._specs[name], self._addresses[self.count % 2][name]
            arrays[name], target = self._pool.pinned.take(_shape(spec), np.dtype(spec.dtype))
            check(driver.cuMemcpyDtoHAsync(target, source, arrays[name].nbytes, self._stream))
        self._held.append(arrays)
        check(driver.cuEventRecord(event, self._stream))

        def wait() -> Arrays:
            check(driver.cuEventSynchronize(event))
            self._held.clear()
            return {name: array.copy() for name, array in arrays.items()}

        return wait

    def keep(self, names: Sequence[str]) -> dict[str, Any]:
        kept = {n: self._pool.empty(self._specs[n], _shape(self._specs[n]))[0] for n in names}
        for name, resident in kept.items():
            resident.read(self._addresses[self.count % 2][name], self._stream)
        return kept


def _shape(spec: TensorSpec) -> tuple[int, ...]:
    return tuple(int(size or 0) for size in spec.shape)
