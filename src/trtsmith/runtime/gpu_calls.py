"""Calls on GPU arrays. They are queued on the caller's stream, like its library's own work."""

from typing import Any, NamedTuple

import numpy as np

from trtsmith.core.arrays import conform
from trtsmith.core.cuda import Context
from trtsmith.core.tensors import Shape
from trtsmith.runtime import gpu_arrays
from trtsmith.runtime.gpu_arrays import Library
from trtsmith.runtime.lane import Lane
from trtsmith.runtime.program import Program
from trtsmith.runtime.slot import Addresses, Slot


class _Results(NamedTuple):
    arrays: tuple[Any, ...]
    addresses: Addresses


class _Expected(NamedTuple):
    """All that another call like the last one needs, made ready while the GPU was busy."""

    library: Library
    shapes: tuple[Shape, ...]
    results: _Results


class GpuCalls:
    def __init__(self, program: Program, lane: Lane, gpu: int, context: Context) -> None:
        self._program = program
        self._inputs, self._outputs = program.inputs, program.outputs
        self._names = [spec.name for spec in program.inputs]
        self._lane, self._gpu, self._context = lane, gpu, context
        self.expected: _Expected | None = None

    def repeat(self, inputs: Any) -> dict[str, Any] | None:
        """The short path, for arrays that are just like the last call's. None for any others.

        The GPU idles until the launch, so as little as possible comes before it.
        """
        named = type(inputs) is dict
        if (len(inputs) if named else 1) != len(self._names):
            return None
        arrays = list(map(inputs.get, self._names)) if named else [inputs]
        with self._lane.lock:
            if self.expected is None:
                return None
            library, shapes, results = self.expected
            if (addresses := library.addresses_if_alike(arrays)) is None:
                return None
            with self._context:
                return self._launch(library, shapes, addresses, results)

    def run(self, inputs: dict[str, Any], kind: type[Library], example: Any) -> dict[str, Any]:
        """`example` is one of the inputs, and belongs to the library `kind`."""
        lane = self._lane
        with lane.lock, self._context:
            lane.check_open()
            library = kind(example, self._gpu, lane.stream)
            views, foreign = [], False
            for spec in self._inputs:
                array = inputs[spec.name]
                if (owner := gpu_arrays.library_of(array)) is kind:
                    views.append(library.view(spec, array))
                elif owner is None:
                    views.append(library.upload(spec, conform(spec, array)))
                else:
                    views.append(gpu_arrays.foreign_view(spec, array, self._gpu, library.stream))
                    foreign = True
            on_host = self._program.shape_inputs
            key = self._program.key(
                [
                    _as_shape(inputs[on_host[i]]) if i in on_host else view
                    for i, (view, _) in enumerate(views)
                ]
            )
            outputs = self._launch(library, key, tuple(address for _, address in views))
            if foreign:  # Their library could otherwise reuse their memory too early.
                lane.drain()
            return outputs

    def _launch(
        self,
        library: Library,
        shapes: tuple[Shape, ...],
        inputs: Addresses,
        results: _Results | None = None,
    ) -> dict[str, Any]:
        lane, stream = self._lane, library.stream
        slot = lane.slot(shapes)
        self.expected = None
        lane.begin(stream)
        try:
            if slot.unsized:
                arrays = lane.run_unsized(slot, inputs, stream, library.empty)
            else:
                results = results or self._allocate(library, slot)
                lane.run_in_place(slot, inputs + results.addresses, stream)
                arrays = list(results.arrays)
        finally:
            lane.end(stream)
        if library.repeats and not slot.unsized and not self._program.shape_inputs:
            self.expected = _Expected(library, shapes, self._allocate(library, slot))
        arrays = library.hand_over(arrays)
        return {spec.name: array for spec, array in zip(self._outputs, arrays, strict=True)}

    def _allocate(self, library: Library, slot: Slot) -> _Results:
        return _Results(*zip(*map(library.empty, self._outputs, slot.output_shapes), strict=True))


def _as_shape(array: Any) -> np.ndarray:
    """TensorRT reads a shape on the host, so one that is on the GPU is fetched."""
    return np.array(array.tolist() if hasattr(array, "tolist") else array, np.int64)
