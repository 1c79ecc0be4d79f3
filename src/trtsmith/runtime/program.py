"""A plan loaded on a GPU: what it binds, and the contexts that run it."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trtsmith.artifact.planfile import PlanFile
from trtsmith.core.cache import CacheEntry
from trtsmith.core.cuda import Gpu, out_of_memory
from trtsmith.core.shapes import Profile, Range, choose_profile
from trtsmith.core.tensors import Shape
from trtsmith.errors import ExecutionError, InputError, TrtsmithError, UnavailableError
from trtsmith.runtime.refit import restore_weights
from trtsmith.tensorrt.flavour import install_command, load_tensorrt
from trtsmith.tensorrt.layers import Layer, parse_layers
from trtsmith.tensorrt.messages import advice_for, cleaned
from trtsmith.tensorrt.plugins import load_plugin

log = logging.getLogger(__name__)

Key = tuple[Shape, ...]  # The inputs' shapes, and then the values of those that are shapes.
_COMPILE_SECONDS = 0.25  # A first run that takes longer than this has compiled kernels.


class Program:
    """The GPU's context must be current for every method."""

    def __init__(self, plan: PlanFile, gpu: Gpu, plugins: Sequence[Path]) -> None:
        try:
            self.trt = trt = load_tensorrt(plan.flavour)
        except UnavailableError as error:
            raise UnavailableError(
                f"The engine was built with {plan.built_with}. {error} Or: {plan.rebuild_command}"
            ) from error
        for path in plugins or plan.plugin_files():
            load_plugin(trt, path)
        self._runtime = trt.api.Runtime(trt.logger)
        self.engine = engine = self._runtime.deserialize_cuda_engine(plan.content)
        if engine is None:
            raise self._refusal(plan, gpu)
        restore_weights(trt, engine, plan)
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        for name in names:
            self._check_bindable(name)
        specs = [
            trt.describe(name, engine.get_tensor_dtype(name), engine.get_tensor_shape(name))
            for name in names
        ]
        is_input = trt.api.TensorIOMode.INPUT
        self.inputs = tuple(s for s in specs if engine.get_tensor_mode(s.name) == is_input)
        self.outputs = tuple(spec for spec in specs if spec not in self.inputs)
        self.profiles = tuple(map(self._profile, range(engine.num_optimization_profiles)))
        on_host = trt.api.TensorLocation.HOST
        self.shape_inputs = {
            index: spec.name
            for index, spec in enumerate(self.inputs)
            if engine.get_tensor_location(spec.name) == on_host
        }
        self._cache_key = plan.sha256, trt.version, gpu.name
        self._lock = threading.Lock()
        self._kernels: dict[int, _Kernels] = {}

    def key(self, arrays: Sequence[Any]) -> Key:
        """What a context has to be bound to, for a call on these inputs."""
        shapes = tuple(tuple(array.shape) for array in arrays)
        if not self.shape_inputs:
            return shapes
        return shapes + tuple(tuple(arrays[i].reshape(-1).tolist()) for i in self.shape_inputs)

    def profile_for(self, key: Key) -> int:
        shapes = {spec.name: shape for spec, shape in zip(self.inputs, key, strict=False)}
        profile = choose_profile(self.profiles, shapes)
        for name, values in zip(self.shape_inputs.values(), key[len(shapes) :], strict=True):
            low, _, high = self.engine.get_tensor_profile_values(profile, name)
            if not all(a <= n <= b for a, n, b in zip(low, values, high, strict=False)):
                raise InputError(
                    f"Input {name!r} is {list(values)}, but must lie from {list(low)} to "
                    f"{list(high)}. Build again with --values that include it."
                )
        return profile

    def _refusal(self, plan: PlanFile, gpu: Gpu) -> TrtsmithError:
        reason = self.trt.take_errors()
        if _means_out_of_memory(reason):
            return out_of_memory()
        advice = f"Build it again on this machine: {plan.rebuild_command}"
        if self.trt.builds_without_gpu and gpu.target not in self.trt.known_targets():
            advice = (
                f"TensorRT-RTX does not support this GPU: run {install_command('tensorrt')}, and "
                "build again. To build for other machines only, name them with --target."
            )
        return UnavailableError(
            f"The engine was built with {plan.built_with}, and {self.trt.title} on {gpu.name} "
            f"({gpu.target}) cannot load it: {cleaned(reason)}\n{advice}"
        )

    def _check_bindable(self, name: str) -> None:
        api, engine = self.trt.api, self.engine
        is_output = engine.get_tensor_mode(name) == api.TensorIOMode.OUTPUT
        if (
            is_output and engine.get_tensor_location(name) != api.TensorLocation.DEVICE
        ) or engine.get_tensor_format(name) != api.TensorFormat.LINEAR:
            raise InputError(
                f"Tensor {name!r} is a host output or has a packed layout, which trtsmith cannot "
                "bind. Build the engine with plain tensors for inputs and outputs."
            )

    def _profile(self, index: int) -> Profile:
        def ranges(name: str, shape: tuple[Any, ...]) -> tuple[Range, ...]:
            if None not in shape:
                return tuple(map(Range.fixed, shape))
            return tuple(map(Range, *self.engine.get_tensor_profile_shape(name, index)))

        return {spec.name: ranges(spec.name, spec.shape) for spec in self.inputs}

    def layers(self, context: Any = None) -> tuple[Layer, ...]:
        """Those of the context's profile, or else of the first."""
        inspector = self.engine.create_engine_inspector()
        if context is not None:
            inspector.execution_context = context
        text = inspector.get_engine_information(self.trt.api.LayerInformationFormat.JSON)
        self.require(text, "describe the engine")
        return parse_layers(text)

    def require(self, succeeded: Any, action: str) -> None:
        """TensorRT reports failure by returning False or None, and logs the reason."""
        if not succeeded:
            reason = self.trt.take_errors()
            if _means_out_of_memory(reason):
                raise out_of_memory()
            advice = advice_for(reason) or "Check the inputs against the model."
            raise ExecutionError(
                f"{self.trt.title} could not {action}: {cleaned(reason)}\n"
                f"{advice} --debug shows TensorRT's log."
            )

    def create_context(self, profile: int, stream: int) -> Any:
        with self._lock:
            if profile not in self._kernels:
                stored = CacheEntry("kernels", *self._cache_key, profile)
                self._kernels[profile] = _Kernels(self, stored)
            context = self.engine.create_execution_context(self._kernels[profile].settings)
        self.require(context is not None, "create a context")
        if profile:
            self.require(context.set_optimization_profile_async(profile, stream), "set a profile")
        return context

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Around work that may compile kernels, so that they outlive even a killed process."""
        start = time.perf_counter()
        yield
        if time.perf_counter() - start > _COMPILE_SECONDS:
            self._store_kernels()

    def _store_kernels(self) -> None:
        with self._lock:
            for kernels in self._kernels.values():
                kernels.store()

    def close(self) -> None:
        self._store_kernels()
        self._kernels.clear()
        self.engine = None
        self._runtime = None


class _Kernels:
    """The settings for one profile's contexts and, on RTX, the kernels compiled for them.

    Reading a cache loads every kernel in it, so each profile has its own, read when first needed.
    """

    def __init__(self, program: Program, stored: CacheEntry) -> None:
        self.settings, self._cache = program.trt.context_settings(program.engine)
        self._stored, self._stored_size = stored, 0
        if self._cache is not None:
            if (blob := stored.read()) and not self._cache.deserialize(blob):
                log.debug("The kernel cache was not accepted: %s", program.trt.take_errors())
            self._stored_size = len(blob or b"")
            program.require(self.settings.set_runtime_cache(self._cache), "use its kernel cache")

    def store(self) -> None:
        blob = None if self._cache is None else self._cache.serialize()
        if blob is not None and blob.nbytes != self._stored_size:
            self._stored_size = blob.nbytes
            self._stored.write(bytes(blob))


def _means_out_of_memory(reason: str) -> bool:
    return "outofmemory" in reason.lower().replace(" ", "").replace("_", "")
