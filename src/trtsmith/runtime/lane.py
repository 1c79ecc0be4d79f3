"""A stream with its own device memory, which runs one call after another."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trtsmith.core.cuda import check, create_event, driver
from trtsmith.errors import InputError
from trtsmith.runtime.memory import DeviceBuffer, bucket
from trtsmith.runtime.program import Key, Program
from trtsmith.runtime.slot import Addresses, Slot

_ALIGNMENT = 256  # What TensorRT asks of every tensor's address.
_SIGHTINGS = 3  # How often a caller's addresses must come before they get a graph.
_PER_THREAD_STREAM = 2  # A handle that means another stream in each thread.


class Lane:
    """Hold `lock`, with the GPU's context current, for every method.

    Work on the lane's memory may go to the caller's stream as well as to its own. `begin` and
    `end` chain it all through one event, so that it never overlaps.
    """

    def __init__(self, program: Program, cached_shapes: int) -> None:
        self.lock = threading.Lock()
        self._program, self._cached_shapes = program, cached_shapes
        self._slots: OrderedDict[Key, Slot] = OrderedDict()
        self._scratch = DeviceBuffer()
        self._buffers = [DeviceBuffer() for _ in program.inputs + program.outputs]
        self.stream = check(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._capture_on = self.stream if cached_shapes else None
        self._idle, self._closed = create_event(), False
        self._last_stream: int | None = None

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

    def slot(self, key: Key) -> Slot:
        """The slot for these input shapes. The least recently used one makes room."""
        if slot := self._slots.get(key):
            self._slots.move_to_end(key)
            return slot
        self.check_open()
        program = self._program
        profile = program.profile_for(key)
        self.drain()
        context = None
        if len(self._slots) >= max(self._cached_shapes, len(program.profiles)):
            alike = (old for old, slot in self._slots.items() if slot.profile == profile)
            evicted = self._slots.pop(next(alike, next(iter(self._slots))))
            evicted.release()
            context = evicted.context if evicted.profile == profile else None
        with program.compiling():
            slot = Slot(program, context or self.create_context(profile), profile, key)
        self._slots[key] = slot
        return slot

    def create_context(self, profile: int) -> Any:
        """All of a lane's contexts share one scratch buffer, as they never run at once."""
        program, scratch = self._program, self._scratch
        if not scratch.size:
            scratch.resize(max(program.trt.scratch_size(program.engine), _ALIGNMENT))
        context = program.create_context(profile, int(self.stream))
        program.trt.give_scratch(context, scratch.address, scratch.size)
        self.drain()
        return context

    def buffers(self, slot: Slot) -> Addresses:
        """The lane's own input and output buffers, grown to fit."""
        for buffer, size in zip(self._buffers, slot.sizes, strict=True):
            if buffer.size < size or not buffer.size:
                self.drain()
                buffer.resize(bucket(size))
        return tuple(buffer.address for buffer in self._buffers)

    def launch(self, slot: Slot, addresses: Addresses, stream: Any) -> None:
        slot.launch(addresses, stream, self._capture_on)

    def run_in_place(self, slot: Slot, addresses: Addresses, stream: Any) -> None:
        """Run on the caller's device memory.

        Frameworks hand out the same blocks again and again, and those get a graph of their own.
        For others, two copies and the lane's graph cost less than launching kernel by kernel.
        """
        if slot.has_graph(addresses) or (
            all(address and not address % _ALIGNMENT for address in addresses)
            and slot.sight(addresses) >= _SIGHTINGS
        ):
            self.launch(slot, addresses, stream)
            return
        own, count = self.buffers(slot), len(self._program.inputs)
        _copy(own[:count], addresses[:count], slot.sizes[:count], stream)
        self.launch(slot, own, stream)
        _copy(addresses[count:], own[count:], slot.sizes[count:], stream)

    def run_unsized(
        self, slot: Slot, inputs: Addresses, stream: Any, empty: Callable[..., tuple[Any, int]]
    ) -> list[Any]:
        """Run on the caller's inputs, and copy the results to arrays made once they have a size."""
        own, arrays = self.buffers(slot), []
        _copy(own[: len(inputs)], inputs, slot.sizes[: len(inputs)], stream)
        self.launch(slot, own, stream)
        for spec, (shape, source) in zip(self._program.outputs, slot.results(own), strict=True):
            array, target = empty(spec, shape)
            _copy((target,), (source,), [math.prod(shape) * np.dtype(spec.dtype).itemsize], stream)
            arrays.append(array)
        return arrays

    def close(self) -> None:
        self._closed = True
        self.drain()
        for slot in self._slots.values():
            slot.release()
            slot.context = None
        self._slots.clear()
        for buffer in (self._scratch, *self._buffers):
            buffer.free()
        check(driver.cuEventDestroy(self._idle))
        check(driver.cuStreamDestroy(self.stream))


def _copy(targets: Addresses, sources: Addresses, sizes: Sequence[int], stream: Any) -> None:
    for target, source, size in zip(targets, sources, sizes, strict=True):
        if size:
            check(driver.cuMemcpyDtoDAsync(target, source, size, stream))
