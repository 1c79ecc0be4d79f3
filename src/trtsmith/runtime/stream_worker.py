"""A stream with its own device memory and contexts."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.core.tensors import Shape, TensorSpec
from trtsmith.errors import InputError
from trtsmith.runtime.cuda import check, create_event, driver
from trtsmith.runtime.loaded_plan import Key, LoadedPlan
from trtsmith.runtime.memory import DeviceBuffer, PinnedPool, bucket, byte_size
from trtsmith.runtime.shape_context import Addresses, ShapeContext

_ALIGNMENT = 256  # What TensorRT asks of every tensor's address.
_SIGHTINGS = 3  # How often a caller's addresses must come before they get a graph.
_PER_THREAD_STREAM = 2  # A handle that means another stream in each thread.


class StreamWorker:
    """Runs calls in turn. Hold `lock`, with the GPU's context current, for every method.

    Work on its memory may go to the caller's stream as well as to its own. `begin` and `end` chain
    it all through one event, so that it never overlaps.
    """

    def __init__(self, plan: LoadedPlan, cached_shapes: int) -> None:
        self.lock = threading.Lock()
        self.plan, self._cached_shapes = plan, cached_shapes
        self._contexts: OrderedDict[Key, ShapeContext] = OrderedDict()
        self.kept: set[Key] = set()  # Their contexts are never evicted.
        self.met: set[Key] = set()  # All that have had a context. It may be read without the lock.
        self._scratch, self._spare = DeviceBuffer(), DeviceBuffer()
        self._buffers = [DeviceBuffer() for _ in plan.inputs + plan.outputs]
        for output, written_over in plan.aliases.items():
            self._buffers[output] = self._buffers[written_over]
        self.stream = check(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.uploaded, self._idle, self._closed = create_event(), create_event(), False
        self._last_stream: int | None = None
        self._capture_on = self.stream if cached_shapes else None

    def check_open(self) -> None:
        if self._closed:
            raise InputError("The engine is closed. Load it again.")

    def begin(self, stream: Any) -> None:
        if (handle := int(stream)) != self._last_stream or handle == _PER_THREAD_STREAM:
            check(driver.cuStreamWaitEvent(stream, self._idle, 0))
            self._last_stream = handle

    def end(self, stream: Any) -> None:
        check(driver.cuEventRecord(self._idle, stream))

    def drain(self) -> None:
        check(driver.cuEventSynchronize(self._idle))
        check(driver.cuStreamSynchronize(self.stream))

    def context_for(self, key: Key) -> ShapeContext:
        """Return the context for these input shapes."""
        contexts = self._contexts
        if context := contexts.get(key):
            contexts.move_to_end(key)
            return context
        self.check_open()
        profile = self.plan.profile_for(key)
        self.drain()
        spare = self.make_room(profile)
        with self.plan.compiling(key):
            contexts[key] = self.bind(key, profile, spare)
        self.met.add(key)
        return contexts[key]

    def make_room(self, profile: int) -> Any:
        """Evict the least recently used context if need be. Return its execution, if that suits."""
        contexts = self._contexts
        loose = [key for key in contexts if key not in self.kept]
        if len(loose) < max(self._cached_shapes, len(self.plan.profiles)):
            return None
        self.drain()
        alike = (old for old in loose if contexts[old].profile == profile)
        evicted = contexts.pop(next(alike, loose[0]))
        spare = evicted.execution if evicted.profile == profile else None
        evicted.close()
        return spare

    def adopt(self, context: ShapeContext) -> None:
        """Take over a context whose work on another worker has ended."""
        self.check_open()
        if context.key in self._contexts:
            context.close()
            return
        self.make_room(context.profile)
        self.give_scratch(context.execution)
        context.start_again(self._capture_on)
        self._contexts[context.key] = context
        self.met.add(context.key)

    def bind(self, key: Key, profile: int, execution: Any = None) -> ShapeContext:
        """Make a context. All of a worker's share one scratch buffer, as they never run at once."""
        if execution is None:
            self._allocate_scratch()
            execution = self.plan.create_context(profile, int(self.stream))
            self.give_scratch(execution)
            self.drain()
        return ShapeContext(self.plan, execution, profile, key, self._capture_on)

    def give_scratch(self, execution: Any) -> None:
        self._allocate_scratch()
        self.plan.trt.give_scratch(execution, self._scratch.address, self._scratch.size)

    def _allocate_scratch(self) -> None:
        if not self._scratch.size:
            self._scratch.resize(max(self.plan.scratch_size, _ALIGNMENT))

    def buffers(self, context: ShapeContext) -> Addresses:
        """Return the worker's own input and output buffers, grown to fit."""
        for buffer, size in zip(self._buffers, context.sizes, strict=True):
            if buffer.size < size or not buffer.size:
                self.drain()
                buffer.resize(bucket(size))
        return tuple(buffer.address for buffer in self._buffers)

    def spare(self, size: int) -> int:
        """Return the address of so many bytes, for making one input."""
        if self._spare.size < size:
            self.drain()
            self._spare.resize(bucket(size + size // 2))
        return self._spare.address

    def run_on_zeros(self, context: ShapeContext) -> None:
        """Run for the sake of what TensorRT does in a run, and wait for it."""
        addresses, stream = self.buffers(context), self.stream
        self.begin(stream)
        try:
            for address, size in zip(
                addresses[: len(self.plan.inputs)], context.sizes, strict=False
            ):
                if size:
                    check(driver.cuMemsetD8Async(address, 0, size, stream))
            context.launch(addresses, stream)
        finally:
            self.end(stream)
            self.drain()

    def run_in_place(self, context: ShapeContext, addresses: Addresses, stream: Any) -> None:
        """Run on the caller's device memory.

        Frameworks hand out the same blocks again and again, and those get a graph of their own.
        For others, two copies and the worker's graph cost less than launching kernel by kernel.
        An engine that writes over an input always gets a copy.
        """
        if addresses in context.graphs or (
            not self.plan.aliases
            and all(address and not address % _ALIGNMENT for address in addresses)
            and context.sight(addresses) >= _SIGHTINGS
        ):
            context.launch(addresses, stream)
            return
        own, count = self.buffers(context), len(self.plan.inputs)
        _copy(own[:count], addresses[:count], context.sizes[:count], stream)
        context.launch(own, stream)
        _copy(addresses[count:], own[count:], context.sizes[count:], stream)

    def run_unsized(
        self,
        context: ShapeContext,
        inputs: Addresses,
        stream: Any,
        empty: Callable[..., Any],
        pinned: PinnedPool,
    ) -> tuple[Any, ...]:
        """Run on the caller's inputs, and copy the results to arrays made once they have a size."""
        own, arrays = self.buffers(context), []
        _copy(own[: len(inputs)], inputs, context.sizes[: len(inputs)], stream)
        context.launch(own, stream)
        results, padding = context.results(own), self.plan.padding
        counts = fetch([each for each in results if each[0].name in padding.counts], stream, pinned)
        padding.check(counts)
        for spec, shape, source in results:
            if spec.name not in counts:
                array, target = empty(spec, true := padding.true_shape(spec.name, shape, counts))
                _copy_corner(target, source, true, shape, spec.dtype, stream)
                arrays.append(array)
        return tuple(arrays)

    def free_memory(self) -> None:
        """Free the scratch memory and the buffers, which no context may be using."""
        for buffer in (self._scratch, self._spare, *self._buffers):
            buffer.free()

    def close(self) -> None:
        self._closed = True
        self.drain()
        while self._contexts:
            self._contexts.popitem()[1].close()
        self.free_memory()
        check(driver.cuEventDestroy(self._idle))
        check(driver.cuEventDestroy(self.uploaded))
        check(driver.cuStreamDestroy(self.stream))


def fetch(
    results: Sequence[tuple[TensorSpec, Shape, int]], stream: Any, pinned: PinnedPool
) -> Arrays:
    """Bring results to the host, and wait for them."""
    arrays = {}
    try:
        for spec, shape, source in results:
            arrays[spec.name], target = pinned.take(shape, np.dtype(spec.dtype))
            check(driver.cuMemcpyDtoHAsync(target, source, arrays[spec.name].nbytes, stream))
    finally:
        if arrays:
            check(driver.cuStreamSynchronize(stream))
    return {name: array.copy() for name, array in arrays.items()}


def _copy_corner(
    target: int, source: int, shape: Shape, padded: Shape, dtype: str, stream: Any
) -> None:
    """Copy the part of a padded array that has the true shape."""
    if shape[1:] == padded[1:] or 0 in shape:
        _copy((target,), (source,), [byte_size(shape, dtype)], stream)
        return
    narrow, wide = byte_size(shape[1:], dtype), byte_size(padded[1:], dtype)
    for row in range(shape[0]):
        _copy_corner(
            target + row * narrow, source + row * wide, shape[1:], padded[1:], dtype, stream
        )


def _copy(targets: Addresses, sources: Addresses, sizes: Sequence[int], stream: Any) -> None:
    for target, source, size in zip(targets, sources, sizes, strict=True):
        if size:
            check(driver.cuMemcpyDtoDAsync(target, source, size, stream))
