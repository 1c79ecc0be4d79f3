"""Merges the calls that several threads make at once into batches.

A caller that finds a lane free runs at once, and takes along those that wait with its shapes. So a
lone caller waits for nobody. Batches have a power of two of calls, which keeps the shapes few.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.core.shapes import Profile, admits
from trtsmith.core.tensors import Shape
from trtsmith.errors import TrtsmithError

_LANES = 2  # One batch is gathered while another computes.
# Each caller wakes the next. Woken at once, they would fight over the interpreter's lock.
_CHAINS = 2

Run = Callable[[Sequence[Arrays]], Arrays]  # Joins the inputs of calls, and runs them.


class _Call:
    leads = False  # Whether it runs a batch itself.
    has_lane = False  # Whether it hands one on when it leaves.
    has_left = False
    outputs: Arrays | None = None  # None if its batch has failed.
    asleep: "collections.deque[_Call] | None" = None  # The others of its batch.

    def __init__(self, inputs: Arrays) -> None:
        self.inputs, self.sleep = inputs, threading.Lock()
        self.sleep.acquire()


@dataclass
class _Queue:
    """The calls of one shape."""

    waiting: collections.deque[_Call] = field(default_factory=collections.deque)
    free: int = _LANES
    alone: dict[str, Shape] = field(default_factory=dict)  # The outputs of one call.
    axes: dict[int, dict[str, int]] = field(default_factory=dict)  # By the counts that are ready.
    tried: int = 1  # The largest count that was begun.


class Merger:
    """The samples must be independent, and every input must have the batch on axis 0."""

    def __init__(self, run: Run, profiles: Sequence[Profile]) -> None:
        self._run, self._profiles, self._lock = run, profiles, threading.Lock()
        self._queues = dict[tuple[Shape, ...], _Queue]()
        self._trial: threading.Thread | None = None

    def __call__(self, inputs: Arrays) -> Arrays:
        call, key = _Call(inputs), tuple(array.shape for array in inputs.values())
        with self._lock:
            queue = self._queues.get(key) or self._queues.setdefault(key, _Queue())
            if queue.free:
                call.leads = call.has_lane = True
                queue.free -= 1
            else:
                queue.waiting.append(call)
        try:
            if not call.leads:
                call.sleep.acquire()
            if call.leads:
                self._lead(queue, call)
        finally:
            self._leave(queue, key, call)
        # Where a batch has failed, only the call at fault is to.
        return self._run([inputs]) if call.outputs is None else call.outputs

    def _lead(self, queue: _Queue, leader: _Call) -> None:
        with self._lock:
            self._try_larger(queue, leader.inputs)
            count = max((n for n in queue.axes if n <= len(queue.waiting) + 1), default=1)
            calls = [leader, *(queue.waiting.popleft() for _ in range(count - 1))]
        if count == 1:
            leader.outputs = self._run([leader.inputs])
            queue.alone = {name: array.shape for name, array in leader.outputs.items()}
            return
        try:
            with contextlib.suppress(TrtsmithError):
                outputs, axes = self._run([each.inputs for each in calls]), queue.axes[count]
                parts = zip(*(_parts(outputs[n], count, axes[n]) for n in outputs), strict=True)
                for call, own in zip(calls, parts, strict=True):
                    call.outputs = dict(zip(outputs, own, strict=True))
        finally:
            with self._lock:
                if not calls[-1].has_left:
                    # By the time that the last has woken, most of these wait again.
                    leader.has_lane, calls[-1].has_lane = False, True
                leader.asleep = collections.deque(calls[1:])
                for _ in range(_CHAINS - 1):
                    _wake_one(leader.asleep)

    def _leave(self, queue: _Queue, key: tuple[Shape, ...], call: _Call) -> None:
        """Hand its lane to the call that has waited longest."""
        with self._lock:
            call.has_left = True
            if call.asleep:
                _wake_one(call.asleep)
            if not call.has_lane:
                if call.asleep is None and call in queue.waiting:  # It was interrupted.
                    queue.waiting.remove(call)
            elif queue.waiting:
                heir = queue.waiting.popleft()
                heir.leads = heir.has_lane = True
                heir.sleep.release()
            else:
                queue.free += 1
                if queue.free == _LANES and queue.tried == 1:
                    del self._queues[key]

    def _try_larger(self, queue: _Queue, inputs: Arrays) -> None:
        """A new size may take seconds to compile, so it first runs on a thread of its own."""
        count, is_busy = 2 * queue.tried, self._trial and self._trial.is_alive()
        if is_busy or not queue.alone or count > len(queue.waiting) + 1:
            return
        shapes = {name: (count * len(array), *array.shape[1:]) for name, array in inputs.items()}
        if any(admits(profile, shapes) for profile in self._profiles):
            queue.tried, own = count, {name: array.copy() for name, array in inputs.items()}
            trial = threading.Thread(
                target=self._try, args=(queue, own, count), name="trtsmith-merge"
            )
            with contextlib.suppress(RuntimeError):  # The interpreter is ending.
                trial.start()
                self._trial = trial

    def _try(self, queue: _Queue, inputs: Arrays, count: int) -> None:
        """Use this count from now on, if each output grows with it along one axis."""
        with contextlib.suppress(Exception):  # The callers lose nothing by it.
            outputs = self._run([inputs] * count)
            axes = {
                name: axis
                for name, shape in queue.alone.items()
                for axis, size in enumerate(shape)
                if outputs[name].shape == (*shape[:axis], count * size, *shape[axis + 1 :])
            }
            if len(axes) == len(outputs):
                with self._lock:
                    queue.axes[count] = axes

    def close(self) -> None:
        if self._trial:
            self._trial.join()


def _wake_one(asleep: collections.deque[_Call]) -> None:
    while asleep:
        if not (call := asleep.popleft()).has_left:
            call.asleep = asleep
            call.sleep.release()
            return


def _parts(array: np.ndarray, count: int, axis: int) -> list[np.ndarray]:
    """Copy each call's share. NumPy's own copy would let go of the interpreter's lock."""
    whole = array.reshape(
        *array.shape[:axis], count, array.shape[axis] // count, *array.shape[axis + 1 :]
    )
    shares = np.ascontiguousarray(np.moveaxis(whole, axis, 0))
    rows = shares.reshape(count, shares[0].size).view(np.uint8)
    return [np.ndarray(shares.shape[1:], shares.dtype, bytearray(row.data)) for row in rows]
