"""A plan loaded on a GPU: what it binds, and the contexts that run it."""

import contextlib
import logging
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtsmith.core.cache import CacheEntry
from trtsmith.core.shapes import Profile, Range, Shapes, choose_profile
from trtsmith.core.tensors import Shape, TensorSpec
from trtsmith.errors import ExecutionError, InputError, UnavailableError
from trtsmith.formats.kernels_file import Owner, ShippedKernels
from trtsmith.formats.padding import Padding
from trtsmith.formats.planfile import PlanFile
from trtsmith.runtime import stalls
from trtsmith.runtime.capture_guard import OF_THE_PROCESS, CaptureGuard
from trtsmith.runtime.cuda import Gpu, out_of_memory
from trtsmith.runtime.refit import restore_weights
from trtsmith.runtime.tensorrt.flavour import TensorRT, install_command, load_tensorrt
from trtsmith.runtime.tensorrt.layers import Layer, parse_layers
from trtsmith.runtime.tensorrt.messages import advice_for, cleaned
from trtsmith.runtime.tensorrt.plugins import load_plugin
from trtsmith.runtime.trust import HOW_TO_TRUST, allows_host_code, plugins_for

log = logging.getLogger(__name__)

Key = tuple[Shape, ...]  # The inputs' shapes, and then the values of those that are shapes.
Kernels = Mapping[int, CacheEntry]  # By the index of their profile.
_COMPILE_SECONDS = 0.25  # A first run that takes longer than this has compiled kernels.


class LoadedPlan:
    """A deserialised engine. The GPU's context must be current for every method."""

    def __init__(self, file: PlanFile, gpu: Gpu, plugins: Sequence[Path]) -> None:
        try:
            self.trt = trt = load_tensorrt(file.flavour)
        except UnavailableError as error:
            raise UnavailableError(
                f"The engine was built with {file.built_with}. {error} Or: {file.rebuild_command}"
            ) from error
        self.plugins = plugins_for(file.path, file.manifest, plugins)
        for path in self.plugins:
            load_plugin(trt, path)
        self._runtime = trt.api.Runtime(trt.logger)
        built = file.manifest.builder if file.manifest else None
        if allows_host_code():
            self._runtime.engine_host_code_allowed = True
        elif built and built.version_compatible:
            raise InputError(f"'{file.path}' is version-compatible. {HOW_TO_TRUST}")
        if built and built.dla is not None:
            self._runtime.DLA_core = built.dla
        with OF_THE_PROCESS.compiling():  # It loads kernels.
            self.engine = engine = self._runtime.deserialize_cuda_engine(file.content)
        if engine is None:
            raise self._refusal(file, gpu)
        restore_weights(trt, engine, file)
        specs = [
            trt.describe(name, engine.get_tensor_dtype(name), engine.get_tensor_shape(name))
            for name in map(engine.get_tensor_name, range(engine.num_io_tensors))
        ]
        is_input = trt.api.TensorIOMode.INPUT
        self.inputs = tuple(s for s in specs if engine.get_tensor_mode(s.name) == is_input)
        self.outputs = tuple(spec for spec in specs if spec not in self.inputs)
        self.padding = Padding(self.outputs)
        names = [spec.name for spec in self.inputs + self.outputs]
        shared = {spec.name: trt.aliased_input(engine, spec.name) for spec in self.outputs}
        # By the index of each output that is written over an input, that input's.
        self.aliases = {names.index(a): names.index(b) for a, b in shared.items() if b}
        for spec in specs:
            self._check_bindable(spec)
        self.profiles = tuple(map(self._profile, range(engine.num_optimization_profiles)))
        self.shape_inputs = [i for i, spec in enumerate(self.inputs) if self._on_host(spec.name)]
        self.scratch_size = trt.scratch_size(engine)
        self._owner = Owner(file.sha256, trt.version, gpu.name)
        self._shipped = ShippedKernels(file.path, self._owner)
        self._for_any_context: bytes | None = None  # What making the first one had to compile.
        self._lock = threading.Lock()
        self._guard = CaptureGuard()  # For this plan's kernel caches.
        self._storing = threading.Lock()
        self._told_of_a_stall = False
        self.waits = (
            False  # Whether a launch is known to wait for the GPU, as one with a loop does.
        )
        self._kernels: dict[int, _Kernels] = {}
        self.borrowed: Kernels = {}  # From other plans, for the profiles that have none stored.

    def key(self, arrays: Sequence[Any]) -> Key:
        """Return what a context has to be bound to, for a call on these inputs."""
        shapes = tuple(tuple(array.shape) for array in arrays)
        if not self.shape_inputs:
            return shapes
        return shapes + tuple(tuple(arrays[i].reshape(-1).tolist()) for i in self.shape_inputs)

    def split_key(self, key: Key) -> tuple[Shapes, dict[str, np.ndarray]]:
        """Name a key's shapes and values. A spare 0 ends the values, so that none is empty."""
        shapes = {spec.name: shape for spec, shape in zip(self.inputs, key, strict=False)}
        on_host = zip((self.inputs[i] for i in self.shape_inputs), key[len(shapes) :], strict=True)
        return shapes, {spec.name: np.array([*values, 0], spec.dtype) for spec, values in on_host}

    def profile_for(self, key: Key) -> int:
        shapes, on_host = self.split_key(key)
        profile = choose_profile(self.profiles, shapes)
        for name, values in on_host.items():
            low, _, high = self.engine.get_tensor_profile_values(profile, name)
            if not all(a <= n <= b for a, n, b in zip(low, values[:-1], high, strict=False)):
                raise InputError(
                    f"Input {name!r} is {values[:-1].tolist()}, but must lie from {list(low)} to "
                    f"{list(high)}. Build again with --values that include it."
                )
        return profile

    def _refusal(self, file: PlanFile, gpu: Gpu) -> UnavailableError:
        reason = self._reason()
        advice = f"Build it again on this machine: {file.rebuild_command}"
        if re.search("host ?code|lean runtime", reason, re.IGNORECASE):
            advice = HOW_TO_TRUST
        elif self.trt.builds_without_gpu and gpu.target not in self.trt.known_targets():
            advice = (
                f"TensorRT-RTX does not support this GPU: run {install_command('tensorrt')}, and "
                "build again. To build for other machines only, name them with --target."
            )
        return UnavailableError(
            f"The engine was built with {file.built_with}, and {self.trt.title} on {gpu.name} "
            f"({gpu.target}) cannot load it: {cleaned(reason)}\n{advice}"
        )

    def _on_host(self, name: str) -> bool:
        return self.engine.get_tensor_location(name) == self.trt.api.TensorLocation.HOST

    def _check_bindable(self, spec: TensorSpec) -> None:
        packed = self.engine.get_tensor_format(spec.name) != self.trt.api.TensorFormat.LINEAR
        if packed or (spec in self.outputs and self._on_host(spec.name)):
            raise InputError(
                f"Tensor {spec.name!r} is a host output or has a packed layout, which trtsmith "
                "cannot bind. Build the engine with plain tensors for inputs and outputs."
            )

    def _profile(self, index: int) -> Profile:
        def ranges(name: str, shape: tuple[Any, ...]) -> tuple[Range, ...]:
            if None not in shape:
                return tuple(map(Range.fixed, shape))
            return tuple(map(Range, *self.engine.get_tensor_profile_shape(name, index)))

        return {spec.name: ranges(spec.name, spec.shape) for spec in self.inputs}

    def layers(self, context: Any = None) -> tuple[Layer, ...]:
        """List the layers of the context's profile, or else of the first."""
        inspector = self.engine.create_engine_inspector()
        if context is not None:
            inspector.execution_context = context
        text = inspector.get_engine_information(self.trt.api.LayerInformationFormat.JSON)
        self.require(text, "describe the engine")
        return parse_layers(text)

    def require(self, succeeded: Any, action: str) -> None:
        """Raise the reason that TensorRT logged, if it returned False or None."""
        if not succeeded:
            reason = self._reason()
            advice = advice_for(reason) or "Check the inputs against the model."
            raise ExecutionError(
                f"{self.trt.title} could not {action}: {cleaned(reason)}\n"
                f"{advice} --debug shows TensorRT's log."
            )

    def _reason(self) -> str:
        """Return what TensorRT has logged, or raise if it ran out of memory."""
        reason = self.trt.take_errors()
        if re.search("out[ _]?of[ _]?memory", reason, re.IGNORECASE):
            raise out_of_memory()
        return reason

    def stored_kernels(self, profile: int) -> CacheEntry:
        return self._owner.cached(profile)

    def create_context(self, profile: int, stream: int) -> Any:
        with self._lock:
            is_first = not self._kernels
            if profile not in self._kernels:
                self._kernels[profile] = self._kernels_for(profile)
            kernels = self._kernels[profile]
            context = self.engine.create_execution_context(kernels.settings)
            if is_first and kernels.began_empty and (blob := kernels.serialised()) is not None:
                self._for_any_context = bytes(blob)
        self.require(context is not None, "create a context")
        self.trt.shorten_markers(self.engine, context)
        if profile:
            chosen = False
            with contextlib.suppress(RuntimeError):  # Its words say less than TensorRT's log.
                chosen = context.set_optimization_profile_async(profile, stream)
            self.require(chosen, f"use profile {profile}")
        return context

    def _kernels_for(self, profile: int) -> "_Kernels":
        """Start from the profile's own: this machine's, or else those that came with the plan."""
        kernels = _Kernels(self.trt, self.engine, stored := self.stored_kernels(profile))
        if self.trt.compiles_at_run_time:
            if not (kernels.take(stored.read()) or kernels.take(self._shipped.read(profile))):
                # A context is made on the first profile, so every other needs its kernels too.
                lent = [self.borrowed[i].read() for i in sorted({0, profile}) if i in self.borrowed]
                for blob in lent or [self._for_any_context]:
                    kernels.borrow(blob)
            self.require(kernels.use(), "use its kernel cache")
        return kernels

    @contextlib.contextmanager
    def compiling(self, awaited: Key | None = None) -> Iterator[None]:
        """Store the kernels that the block compiles, so that they outlive a killed process.

        If other blocks are running, the last to end does that, since only RTX 1.8 promises that a
        cache may be read while it is filled. `awaited` is the key of a call that waits meanwhile.
        """
        with OF_THE_PROCESS.compiling(), self._guard.compiling():
            start = time.perf_counter()
            yield
        if time.perf_counter() - start > _COMPILE_SECONDS:
            self._store_kernels(awaited)

    @contextlib.contextmanager
    def while_nothing_compiles(self) -> Iterator[bool]:
        """Tell, without waiting, whether no thread compiles for any engine until the block ends."""
        with OF_THE_PROCESS.quiet() as anywhere, self._guard.quiet() as here:
            yield anywhere and here

    def _store_kernels(self, awaited: Key | None = None) -> None:
        """Store them. Only a cache that grew shows that a slow call compiled, and did not load."""
        with self._storing:
            with self._guard.quiet(wait=True) as quiet:
                if not quiet:
                    return
                with self._lock:
                    blobs = [(kernels, kernels.serialised()) for kernels in self._kernels.values()]
            grew = [kernels.store(blob) for kernels, blob in blobs]
            if not any(grew) or awaited is None or self._told_of_a_stall:
                return
            self._told_of_a_stall = True
        stalls.tell_of_compiling(self.trt.title, self.split_key(awaited)[0], not self.shape_inputs)

    def close(self) -> None:
        self._store_kernels()
        self._kernels.clear()
        self.engine = self._runtime = None


class _Kernels:
    """The settings for one profile's contexts and, on RTX, the kernels compiled for them.

    Reading a cache loads every kernel in it, so each profile has its own, read when first needed.
    """

    def __init__(self, trt: TensorRT, engine: Any, stored: CacheEntry) -> None:
        self.settings, self._cache = trt.context_settings(engine)
        self._trt, self._stored, self._stored_size = trt, stored, 0
        self.began_empty = True

    def borrow(self, blob: bytes | None) -> bool:
        """RTX 1.6.1 adds each to the last. No version promises that; it only saves time."""
        if not blob:
            return False
        if not self._cache.deserialize(blob):
            log.debug("The kernel cache was not accepted: %s", self._trt.take_errors())
            return False
        self.began_empty = False
        return True

    def take(self, blob: bytes | None) -> bool:
        """Load kernels that are on disk for this profile, and so are stored only if they grow."""
        if accepted := self.borrow(blob):
            self._stored_size = len(blob or b"")
        return accepted

    def use(self) -> bool:
        return self.settings.set_runtime_cache(self._cache)

    def serialised(self) -> Any:
        return None if self._cache is None else self._cache.serialize()

    def store(self, blob: Any) -> bool:
        """Write what `serialised` gave, if it has changed. Return whether it has grown."""
        before = self._stored_size
        if blob is not None and blob.nbytes != before:
            self._stored_size = blob.nbytes
            self._stored.write(bytes(blob))
        return self._stored_size > before
