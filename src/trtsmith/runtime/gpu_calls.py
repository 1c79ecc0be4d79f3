"""Calls on GPU arrays. They are queued on the caller's stream, like its library's own work."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from trtsmith.core.arrays import conform
from trtsmith.core.tensors import Shape, TensorSpec
from trtsmith.runtime import gpu_arrays
from trtsmith.runtime.compiling_ahead import SideCompiler
from trtsmith.runtime.gpu_arrays import Library
from trtsmith.runtime.loaded_plan import Key
from trtsmith.runtime.resident import Resident, ResidentPool
from trtsmith.runtime.shape_context import Addresses, ShapeContext

_Results = tuple[tuple[Any, ...], ...]  # The arrays, and their addresses.
_Empty = Callable[[TensorSpec, Shape], tuple[Any, int]]  # Makes one of each.


class _Expected(NamedTuple):
    """All that another call like the last one needs, made ready while the GPU was busy."""

    library: Library
    key: Key
    results: _Results


class GpuCalls:
    def __init__(self, residents: ResidentPool, gpu: int, aside: SideCompiler) -> None:
        self._residents, worker, pinned = residents, residents.worker, residents.pinned
        self._pinned, self._aside, cuda = pinned, aside, pinned.context
        self._plan, self._worker, self._gpu, self._cuda = worker.plan, worker, gpu, cuda
        self._names = [spec.name for spec in worker.plan.inputs]
        self._output_names = [spec.name for spec in worker.plan.padding.outputs]
        self.expected: _Expected | None = None

    def repeat(self, inputs: Any) -> dict[str, Any] | None:
        """Run on arrays that are just like the last call's. Return None for any others.

        The GPU idles until the launch, so as little as possible comes before it.
        """
        named = type(inputs) is dict
        if (len(inputs) if named else 1) != len(self._names):
            return None
        arrays = list(map(inputs.get, self._names)) if named else [inputs]
        with self._worker.lock:
            if self.expected is None:
                return None
            library, key, results = self.expected
            if (addresses := library.addresses_if_alike(arrays)) is None:
                return None
            with self._cuda:
                return self._launch(library, key, addresses, results)

    def run(
        self, inputs: dict[str, Any], kind: type[Library], example: Any, kept: Collection[str]
    ) -> dict[str, Any]:
        """Run on any arrays. `example` is one of them, and belongs to the library `kind`.

        The `kept` outputs stay in the engine's own memory.
        """
        worker = self._worker
        with worker.lock, self._cuda:
            worker.check_open()
            library = kind(example, self._gpu, worker.stream)
            views, foreign = [], False
            for spec in self._plan.inputs:
                array = inputs[spec.name]
                if isinstance(array, Resident):
                    views.append((array, array.address))
                elif (owner := gpu_arrays.library_of(array)) is kind:
                    views.append(library.view(spec, array))
                elif owner is None:
                    views.append(library.upload(spec, conform(spec, array)))
                else:
                    views.append(gpu_arrays.foreign_view(spec, array, self._gpu, library.stream))
                    foreign = True
            arrays, addresses = map(list, zip(*views, strict=True))
            for index in self._plan.shape_inputs:
                arrays[index] = _as_shape(inputs[self._names[index]])
        self._aside.prepare(worker, key := self._plan.key(arrays))
        with worker.lock, self._cuda:
            outputs = self._launch(library, key, tuple(addresses), kept=kept)
            if foreign:  # Their library could otherwise reuse their memory too early.
                worker.drain()
            return outputs

    def _launch(
        self,
        library: Library,
        key: Key,
        inputs: Addresses,
        results: _Results | None = None,
        kept: Collection[str] = (),
    ) -> dict[str, Any]:
        worker, stream = self._worker, library.stream
        empty = self._keeping(library, kept) if kept else library.empty
        context = worker.context_for(key)
        self.expected, unsized = None, context.unsized or self._plan.padding
        worker.begin(stream)
        try:
            if unsized:
                arrays = worker.run_unsized(context, inputs, stream, empty, self._pinned)
            else:
                arrays, outputs = results or self._allocate(empty, context)
                worker.run_in_place(context, inputs + outputs, stream)
        finally:
            worker.end(stream)
        if kept:
            made = dict(zip(self._output_names, arrays, strict=True))
            given = [name for name in made if name not in kept]
            return made | dict(zip(given, library.hand_over([made[n] for n in given]), strict=True))
        if library.repeats and not unsized and not self._plan.shape_inputs:
            self.expected = _Expected(library, key, self._allocate(empty, context))
        return dict(zip(self._output_names, library.hand_over(arrays), strict=True))

    def _keeping(self, library: Library, kept: Collection[str]) -> _Empty:
        return lambda spec, shape: (self._residents if spec.name in kept else library).empty(
            spec, shape
        )

    def _allocate(self, empty: _Empty, context: ShapeContext) -> _Results:
        made = map(empty, self._plan.outputs, context.output_shapes)
        return tuple(zip(*made, strict=True))


def _as_shape(array: Any) -> np.ndarray:
    """Fetch a shape to the host, where TensorRT reads it."""
    return np.array(array.tolist() if hasattr(array, "tolist") else array, np.int64)
