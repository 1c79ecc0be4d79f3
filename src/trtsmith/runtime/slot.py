"""An execution context bound to one set of input shapes, and its CUDA graphs.

A graph captures the state of its context, so each shape in the cache has a context of its own.
It also captures addresses, so there is one graph for each set of them that keeps coming back.
"""

import logging
import math
from collections import OrderedDict
from typing import Any

import numpy as np

from trtsmith.core.cuda import check, driver
from trtsmith.core.shapes import Shapes
from trtsmith.errors import ExecutionError, InputError
from trtsmith.runtime.program import Key, Program
from trtsmith.runtime.unsized import make_allocator

log = logging.getLogger(__name__)

Addresses = tuple[int, ...]  # The inputs', then the outputs'.
GRAPHS_PER_SHAPE = 8


class Slot:
    def __init__(self, program: Program, context: Any, profile: int, key: Key) -> None:
        self._program, self.context, self.profile = program, context, profile
        self._graphs: OrderedDict[Addresses, Any] = OrderedDict()
        self._sightings: OrderedDict[Addresses, int] = OrderedDict()
        self._has_run = False
        self._failed_captures = 0
        shapes = {spec.name: shape for spec, shape in zip(program.inputs, key, strict=False)}
        self._on_host = {
            name: np.array([*values, 0], program.inputs[index].dtype)  # Never empty.
            for (index, name), values in zip(
                program.shape_inputs.items(), key[len(shapes) :], strict=True
            )
        }
        self.output_shapes = self._bind(shapes)
        self.unsized: dict[int, Any] = {}  # By output, the allocators of those that need one.
        for index, (spec, shape) in enumerate(
            zip(program.outputs, self.output_shapes, strict=True)
        ):
            if min(shape, default=0) < 0:
                self.unsized[index], self.output_shapes[index] = (
                    make_allocator(program.trt.api),
                    (0,),
                )
                taken = context.set_output_allocator(spec.name, self.unsized[index])
                program.require(taken, f"allocate {spec.name!r}")
        unbound = {*self._on_host, *(program.outputs[index].name for index in self.unsized)}
        specs = program.inputs + program.outputs
        self._names = [None if spec.name in unbound else spec.name for spec in specs]
        self.sizes = [
            math.prod(shape) * np.dtype(spec.dtype).itemsize
            for spec, shape in zip(specs, [*shapes.values(), *self.output_shapes], strict=True)
        ]

    def _bind(self, shapes: Shapes) -> list[tuple[int, ...]]:
        program, context = self._program, self.context
        program.trt.take_errors()
        for name, shape in shapes.items():
            program.require(context.set_input_shape(name, shape), f"set the shape of {name!r}")
        for name, values in self._on_host.items():
            program.require(context.set_tensor_address(name, values.ctypes.data), f"bind {name!r}")
        try:
            unset = context.infer_shapes()
            outputs = [tuple(context.get_tensor_shape(spec.name)) for spec in program.outputs]
        except (RuntimeError, ValueError) as error:
            listed = ", ".join(f"{name!r} {shape}" for name, shape in shapes.items())
            raise InputError(
                f"The model cannot take the shapes {listed}: {program.trt.take_errors() or error}\n"
                "Check that shared axes are equal, and that the network takes these sizes."
            ) from error
        program.require(not unset, "work out the output shapes")
        return outputs

    def has_graph(self, addresses: Addresses) -> bool:
        return addresses in self._graphs

    def sight(self, addresses: Addresses) -> int:
        """How often these addresses have come lately, this time included."""
        self._sightings[addresses] = count = self._sightings.pop(addresses, 0) + 1
        if len(self._sightings) > GRAPHS_PER_SHAPE:
            self._sightings.popitem(last=False)
        return count

    def launch(self, addresses: Addresses, stream: Any, capture_on: Any) -> None:
        """Replay the addresses' graph. It is captured on the stream `capture_on`, if one is given.

        The first run of a shape is never captured: TensorRT does deferred work in it.
        """
        graph = self._graphs.get(addresses)
        if graph is not None:
            self._graphs.move_to_end(addresses)
        elif (
            self._has_run
            and capture_on is not None
            and not self.unsized
            and self._failed_captures < 3
        ):
            graph = self._capture(addresses, capture_on)
        if graph is not None:
            check(driver.cuGraphLaunch(graph, stream))
        elif self._has_run:
            self.enqueue(addresses, stream)
        else:
            with self._program.compiling():
                self.enqueue(addresses, stream)
            self._has_run = True

    def enqueue(self, addresses: Addresses, stream: Any) -> None:
        for name, address in zip(self._names, addresses, strict=True):
            bound = name is None or self.context.set_tensor_address(name, address)
            self._program.require(bound, f"bind {name!r}")
        ran = self.context.execute_async_v3(int(stream))
        for allocator in self.unsized.values():
            failure, allocator.failure = allocator.failure, None
            if failure:
                raise failure
        self._program.require(ran, "run the engine")

    def results(self, addresses: Addresses) -> list[tuple[tuple[int, ...], int]]:
        """The shape and the address of each output of the last launch."""
        found = list(zip(self.output_shapes, addresses[len(self._program.inputs) :], strict=True))
        for index, allocator in self.unsized.items():
            found[index] = allocator.shape, allocator.buffer.address
        return found

    def _capture(self, addresses: Addresses, stream: Any) -> Any:
        """None if this engine cannot be captured, or another thread disturbed the capture."""
        self._failed_captures += 1
        if not self._program.trt.can_capture(self.context, int(stream)):
            log.debug("This engine cannot be captured in a CUDA graph.")
            return None
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        check(driver.cuStreamBeginCapture(stream, relaxed))
        try:
            self.enqueue(addresses, stream)
            refusal = None
        except ExecutionError as error:
            refusal = error
        finally:
            status, graph = driver.cuStreamEndCapture(stream)
        try:
            if refusal or status:
                log.debug("No CUDA graph was captured: %s", refusal or status.name)
                return None
            self._graphs[addresses] = check(driver.cuGraphInstantiate(graph, 0))
        finally:
            if not status:
                check(driver.cuGraphDestroy(graph))
        self._failed_captures = 0
        self._sightings.pop(addresses, None)
        self._drop_graphs(keep=GRAPHS_PER_SHAPE)
        return self._graphs[addresses]

    def release(self) -> None:
        self._drop_graphs(keep=0)
        for allocator in self.unsized.values():
            allocator.buffer.free()

    def _drop_graphs(self, keep: int) -> None:
        while len(self._graphs) > keep:
            check(driver.cuGraphExecDestroy(self._graphs.popitem(last=False)[1]))
