"""A TensorRT engine, called like a function."""

import concurrent.futures
import contextlib
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtsmith.artifact.planfile import PlanFile
from trtsmith.core import threads
from trtsmith.core.arrays import Arrays, conform
from trtsmith.core.cuda import Context, check, create_event, driver, primary_context, require_gpu
from trtsmith.core.tensors import by_name
from trtsmith.errors import UnavailableError
from trtsmith.runtime import gpu_arrays, memory
from trtsmith.runtime.gpu_calls import GpuCalls
from trtsmith.runtime.lane import Lane
from trtsmith.runtime.layers import time_layers
from trtsmith.runtime.program import Key, Program
from trtsmith.runtime.runner import Pending, Runner
from trtsmith.tensorrt.flavour import load_tensorrt
from trtsmith.tensorrt.layers import Layer

CACHED_SHAPES = 16
_LANES = 3  # One can upload while one computes and one downloads.
_WORTH_LENDING = 256 << 10  # Smaller results are copied, and so hold no pinned memory.


class Engine(Runner):
    is_engine = True
    _in_flight = _LANES + 1

    def __init__(
        self,
        path: Path,
        gpu: int = 0,
        cached_shapes: int = CACHED_SHAPES,
        plugins: Sequence[Path] = (),
    ) -> None:
        with concurrent.futures.ThreadPoolExecutor(1) as thread:  # CUDA takes a while to start.
            started = threads.start(thread, lambda: (require_gpu(gpu), primary_context(gpu)))
            plan = PlanFile.read(path)
            with contextlib.suppress(UnavailableError):  # A missing GPU is the first thing to say.
                load_tensorrt(plan.flavour)
            card, self._context = started.result()
        with self._context:
            self._program = program = Program(plan, card, plugins)
            self._lanes = [Lane(program, cached_shapes) for _ in range(_LANES)]
        self._pinned = memory.PinnedPool(self._context)
        self._gpu_calls = GpuCalls(program, self._lanes[0], gpu, self._context)
        self._release = weakref.finalize(
            self, _release, self._context, self._lanes, self._pinned, program
        )
        self.inputs, self.outputs, self.profiles = program.inputs, program.outputs, program.profiles
        self._manifest, self.metadata = plan.manifest, plan.metadata
        self.precision = plan.manifest.precision if plan.manifest else "unknown"
        self.device = f"{program.trt.title}, {card.name}"

    def __call__(self, inputs: Any) -> dict[str, Any]:
        if self._gpu_calls.expected and (outputs := self._gpu_calls.repeat(inputs)):
            return outputs
        return self._start(by_name(inputs, self.inputs), 0).result()

    def pinned(self, shape: Sequence[int], dtype: Any = None) -> np.ndarray:
        """An uninitialised array that reaches the GPU with no staging copy. Fill it and pass it.

        Its type defaults to that of the first input.
        """
        with self._context:
            return self._pinned.take(tuple(shape), np.dtype(dtype or self.inputs[0].dtype))[0]

    def _start(self, inputs: dict[str, Any], turn: int) -> Pending:
        for array in inputs.values():
            if library := gpu_arrays.library_of(array):
                return Pending(self._gpu_calls.run(inputs, library, array))
        arrays = [conform(spec, inputs[spec.name]) for spec in self.inputs]
        lane = self._lanes[turn % _LANES]
        with lane.lock, self._context:
            lane.check_open()
            held: list[np.ndarray] = []
            try:
                return self._start_from_host(lane, arrays, held)
            except BaseException:
                lane.drain()  # Copies may still be using the pinned memory in `held`.
                raise

    def _start_from_host(
        self, lane: Lane, arrays: list[np.ndarray], held: list[np.ndarray]
    ) -> Pending:
        slot = lane.slot(self._program.key(arrays))
        addresses, stream = lane.buffers(slot), lane.stream
        lane.begin(stream)
        read_in_place = False
        for array, target in zip(arrays, addresses, strict=False):
            if array.size and memory.is_pinned(array):
                check(driver.cuMemcpyHtoDAsync(target, array.ctypes.data, array.nbytes, stream))
                read_in_place = True
            elif array.size:
                staged, address = self._pinned.take(array.shape, array.dtype)
                held.append(staged)
                memory.upload(array, staged, address, target, stream, self._context)
        uploaded = _mark(stream) if read_in_place else None
        lane.launch(slot, addresses, stream)
        results = {}
        for spec, (shape, source) in zip(self.outputs, slot.results(addresses), strict=True):
            result, address = self._pinned.take(shape, np.dtype(spec.dtype))
            held.append(result)
            results[spec.name] = result
            check(driver.cuMemcpyDtoHAsync(address, source, result.nbytes, stream))
        lane.end(stream)
        if uploaded is not None:  # The caller is free to refill its arrays once we return.
            _await(uploaded)
        return _Download(results, held, _mark(stream), self._context, self._pinned)

    def _key(self, inputs: Arrays) -> Key:
        return self._program.key([inputs[spec.name] for spec in self.inputs])

    def _device_seconds(self, inputs: Arrays, runs: int) -> list[float]:
        self(inputs)  # Leaves the inputs in the first lane's buffers.
        lane, times = self._lanes[0], []
        with lane.lock, self._context:
            slot = lane.slot(self._key(inputs))
            start, stop = create_event(timed=True), create_event(timed=True)
            addresses = lane.buffers(slot)
            for _ in range(runs):
                check(driver.cuEventRecord(start, lane.stream))
                lane.launch(slot, addresses, lane.stream)
                check(driver.cuEventRecord(stop, lane.stream))
                check(driver.cuEventSynchronize(stop))
                times.append(check(driver.cuEventElapsedTime(start, stop)) / 1e3)
            _await(start)
            _await(stop)
        return times

    def _layer_seconds(self, inputs: Arrays, runs: int) -> list[tuple[list[str], str, float]]:
        self(inputs)
        lane = self._lanes[0]
        with lane.lock, self._context:
            return time_layers(self._program, lane, self._key(inputs), runs)

    def _describe_layers(self) -> tuple[tuple[Layer, ...], int]:
        """The layers, and the scratch memory that each stream needs."""
        program = self._program
        with self._context:
            return program.layers(), program.trt.scratch_size(program.engine)

    def close(self) -> None:
        self._release()
        self._gpu_calls.expected = None


class _Download(Pending):
    """Results on their way to pinned memory, which the caller then gets without a second copy."""

    def __init__(
        self, results: Arrays, held: list, event: Any, context: Context, pool: memory.PinnedPool
    ) -> None:
        super().__init__(results)
        self._held, self._event, self._context, self._pool = held, event, context, pool

    def result(self) -> Arrays:
        with self._context:
            _await(self._event)
        self._held.clear()
        lend = self._pool.lent <= memory.LENT_LIMIT
        return {
            name: array if lend and array.nbytes >= _WORTH_LENDING else array.copy()
            for name, array in self._outputs.items()
        }


def _mark(stream: Any) -> Any:
    event = create_event()
    check(driver.cuEventRecord(event, stream))
    return event


def _await(event: Any) -> None:
    check(driver.cuEventSynchronize(event))
    check(driver.cuEventDestroy(event))


def _release(
    context: Context, lanes: list[Lane], pinned: memory.PinnedPool, program: Program
) -> None:
    with context:
        for lane in lanes:
            with lane.lock:
                lane.close()
        pinned.close()
        program.close()
