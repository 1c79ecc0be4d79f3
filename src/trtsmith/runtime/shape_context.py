"""An execution context bound to one set of input shapes, and its CUDA graphs.

A graph captures the state of its context, so each shape in the cache has a context of its own.
It also captures addresses, so there is one graph for each set of them that keeps coming back.
"""

import logging
from collections import OrderedDict
from typing import Any

from trtsmith.core.shapes import Shapes
from trtsmith.core.tensors import Shape, TensorSpec
from trtsmith.errors import ExecutionError, InputError
from trtsmith.runtime.cuda import check, driver
from trtsmith.runtime.loaded_plan import Key, LoadedPlan
from trtsmith.runtime.memory import byte_size
from trtsmith.runtime.unsized import make_allocator

log = logging.getLogger(__name__)

Addresses = tuple[int, ...]  # The inputs', then the outputs'.
GRAPHS_PER_SHAPE = 8


class ShapeContext:
    def __init__(
        self, plan: LoadedPlan, execution: Any, profile: int, key: Key, capture_on: Any
    ) -> None:
        """Bind the shapes. Graphs are captured on the stream `capture_on`, if one is given."""
        self._plan, self.execution, self.profile, self.key = plan, execution, profile, key
        self.graphs: OrderedDict[Addresses, Any] = OrderedDict()
        self._sightings: OrderedDict[Addresses, int] = OrderedDict()
        self._has_run, self._failed_captures = False, 0
        shapes, self._on_host = plan.split_key(key)
        self.output_shapes = self._bind(shapes)
        self.unsized: dict[str, Any] = {}  # The allocators of the outputs that need one.
        for index, spec in enumerate(plan.outputs):
            if min(self.output_shapes[index], default=0) < 0:
                self.output_shapes[index] = (0,)
                self.unsized[spec.name] = allocator = make_allocator(plan.trt.api)
                taken = execution.set_output_allocator(spec.name, allocator)
                plan.require(taken, f"allocate {spec.name!r}")
        self._capture_on = None if self.unsized else capture_on
        specs, unbound = plan.inputs + plan.outputs, self._on_host | self.unsized
        self._names = [None if spec.name in unbound else spec.name for spec in specs]
        self.sizes = [
            byte_size(shape, spec.dtype)
            for spec, shape in zip(specs, [*shapes.values(), *self.output_shapes], strict=True)
        ]

    def _bind(self, shapes: Shapes) -> list[Shape]:
        plan, context = self._plan, self.execution
        plan.trt.take_errors()
        for name, shape in shapes.items():
            plan.require(context.set_input_shape(name, shape), f"set the shape of {name!r}")
        for name, values in self._on_host.items():
            plan.require(context.set_tensor_address(name, values.ctypes.data), f"bind {name!r}")
        try:
            unset = context.infer_shapes()
            outputs = [tuple(context.get_tensor_shape(spec.name)) for spec in plan.outputs]
        except (RuntimeError, ValueError) as error:
            listed = ", ".join(f"{name!r} {shape}" for name, shape in shapes.items())
            raise InputError(
                f"The model cannot take the shapes {listed}: {plan.trt.take_errors() or error}\n"
                "Check that shared axes are equal, and that the network takes these sizes."
            ) from error
        plan.require(not unset, "work out the output shapes")
        return outputs

    def start_again(self, capture_on: Any) -> None:
        """Take the next run for the first, as the context has been given other scratch memory."""
        self._has_run, self._capture_on = False, None if self.unsized else capture_on

    def sight(self, addresses: Addresses) -> int:
        """Count how often these addresses have come lately, this time included."""
        self._sightings[addresses] = count = self._sightings.pop(addresses, 0) + 1
        if len(self._sightings) > GRAPHS_PER_SHAPE:
            self._sightings.popitem(last=False)
        return count

    def launch(self, addresses: Addresses, stream: Any) -> None:
        """Replay the addresses' graph, or else run kernel by kernel.

        The first run of a shape is never captured: TensorRT does deferred work in it.
        """
        graph = self.graphs.get(addresses)
        if graph is not None:
            self.graphs.move_to_end(addresses)
        elif self._has_run and self._capture_on is not None and self._failed_captures < 3:
            with self._plan.while_nothing_compiles() as quiet:
                graph = self._capture(addresses, self._capture_on) if quiet else None
        if graph is not None:
            check(driver.cuGraphLaunch(graph, stream))
        elif self._has_run:
            self.enqueue(addresses, stream)
        else:
            with self._plan.compiling(self.key):
                self.enqueue(addresses, stream)
            self._has_run = True

    def enqueue(self, addresses: Addresses, stream: Any) -> None:
        for name, address in zip(self._names, addresses, strict=True):
            # An empty array of PyTorch has no address, and TensorRT wants one that it never reads.
            at = address or max(addresses)
            bound = name is None or self.execution.set_tensor_address(name, at)
            self._plan.require(bound, f"bind {name!r}")
        ran = self.execution.execute_async_v3(int(stream))
        for allocator in self.unsized.values():
            failure, allocator.failure = allocator.failure, None
            if failure:
                raise failure
        self._plan.require(ran, "run the engine")

    def results(self, addresses: Addresses) -> list[tuple[TensorSpec, Shape, int]]:
        """List each output of the last launch, with its shape and its address."""
        plan = self._plan
        found = zip(plan.outputs, self.output_shapes, addresses[len(plan.inputs) :], strict=True)
        return [
            (spec, own.shape, own.buffer.address)
            if (own := self.unsized.get(spec.name))
            else (spec, shape, address)
            for spec, shape, address in found
        ]

    def _capture(self, addresses: Addresses, stream: Any) -> Any:
        """Capture a graph. Return None if the engine refuses, or another thread disturbs it."""
        self._failed_captures += 1
        if not self._plan.trt.can_capture(self.execution, int(stream)):
            log.debug("This engine cannot be captured in a CUDA graph.")
            self._plan.waits = True
            return None
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        check(driver.cuStreamBeginCapture(stream, relaxed))
        try:
            try:
                self.enqueue(addresses, stream)
            finally:
                status, graph = driver.cuStreamEndCapture(stream)
            check((status,))
            self.graphs[addresses] = check(driver.cuGraphInstantiate(graph, 0))
        except ExecutionError as error:
            log.debug("No CUDA graph was captured: %s", error)
            return None
        finally:
            if not status:
                check(driver.cuGraphDestroy(graph))
        self._failed_captures = 0
        self._sightings.pop(addresses, None)
        self._drop_graphs(keep=GRAPHS_PER_SHAPE)
        return self.graphs[addresses]

    def close(self) -> None:
        self._drop_graphs(keep=0)
        for allocator in self.unsized.values():
            allocator.buffer.free()
        self.execution = None

    def _drop_graphs(self, keep: int) -> None:
        while len(self.graphs) > keep:
            check(driver.cuGraphExecDestroy(self.graphs.popitem(last=False)[1]))
