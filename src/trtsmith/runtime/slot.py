"""An execution context bound to one set of input shapes, and its CUDA graphs.

A graph captures the state of its context, so each shape in the cache has a context of its own.
It also captures addresses, so there is one graph for each set of them that keeps coming back.
"""

import logging
import math
from collections import OrderedDict
from typing import Any

import numpy as np

from trtsmith.cuda import check, driver
from trtsmith.errors import ExecutionError, InputError
from trtsmith.runtime.program import Program
from trtsmith.shapes import Shapes

log = logging.getLogger(__name__)

Addresses = tuple[int, ...]  # The inputs', then the outputs'.
GRAPHS_PER_SHAPE = 8


class Slot:
    def __init__(self, program: Program, context: Any, profile: int, shapes: Shapes) -> None:
        self._program, self.context, self.profile = program, context, profile
        self._graphs: OrderedDict[Addresses, Any] = OrderedDict()
        self._sightings: OrderedDict[Addresses, int] = OrderedDict()
        self._has_run = False
        self._failed_captures = 0
        self.output_shapes = self._bind(shapes)
        specs = program.inputs + program.outputs
        self._names = [spec.name for spec in specs]
        self.sizes = [
            math.prod(shape) * np.dtype(spec.dtype).itemsize
            for spec, shape in zip(specs, [*shapes.values(), *self.output_shapes], strict=True)
        ]

    def _bind(self, shapes: Shapes) -> list[tuple[int, ...]]:
        program, context = self._program, self.context
        program.trt.take_errors()
        for name, shape in shapes.items():
            program.require(context.set_input_shape(name, shape), f"set the shape of {name!r}")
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
        for spec, shape in zip(program.outputs, outputs, strict=True):
            if min(shape, default=0) < 0:
                raise InputError(
                    f"The size of output {spec.name!r} depends on the data, which trtsmith cannot "
                    "run. Export the model without that step."
                )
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
        elif self._has_run and capture_on is not None and self._failed_captures < 3:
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
            self._program.require(self.context.set_tensor_address(name, address), f"bind {name!r}")
        self._program.require(self.context.execute_async_v3(int(stream)), "run the engine")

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
        self.drop_graphs(keep=GRAPHS_PER_SHAPE)
        return self._graphs[addresses]

    def drop_graphs(self, keep: int = 0) -> None:
        while len(self._graphs) > keep:
            check(driver.cuGraphExecDestroy(self._graphs.popitem(last=False)[1]))
