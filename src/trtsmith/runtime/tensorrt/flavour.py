"""The one place that knows how TensorRT 10, TensorRT 11 and TensorRT-RTX differ.

Differences are found by looking for the feature, never by comparing version numbers.
"""

import collections
import contextlib
import functools
import importlib
import importlib.util
import logging
import sys
from collections.abc import Sequence
from typing import Any

from trtsmith.core.arrays import load_dtype
from trtsmith.core.tensors import TensorSpec
from trtsmith.errors import InputError, UnavailableError
from trtsmith.formats.options.kinds import PORTABLE
from trtsmith.formats.tensorrt_versions import TITLES
from trtsmith.runtime.cuda import Gpu
from trtsmith.runtime.tensorrt.messages import WRONG_ENGINE

log = logging.getLogger(__name__)

MODULES = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}

_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "FP8": "float8_e4m3fn",
    "FP4": "float4_e2m1fn",
    "E8M0": "float8_e8m0fnu",
}


def install_command(flavour: str) -> str:
    if flavour == "tensorrt":  # The right package depends on the driver, and a Jetson has its own.
        return "`trtsmith doctor` for the command that installs TensorRT"
    return "`pip install tensorrt-rtx`"


def installed() -> list[str]:
    """List the flavours present, found without loading them."""
    return [
        flavour
        for flavour, module in MODULES.items()
        if sys.modules.get(module) or importlib.util.find_spec(module)
    ]


def choose_flavour(
    present: Sequence[str], gpu: Gpu | None, wish: str | None, targets: Sequence[str]
) -> list[str]:
    """List the flavours that could build here, best first.

    TensorRT proper supports the most GPUs and tunes for the one present, but it needs one, and
    only RTX builds for others.
    """
    able = ["tensorrt", "rtx"] if gpu and not targets else ["rtx"]
    why = "Building for named targets" if targets else "Building without a GPU"
    if wish and wish not in able:
        raise UnavailableError(f"{why} needs TensorRT-RTX. Use --tensorrt rtx.")
    wanted = [wish] if wish else able
    if usable := [flavour for flavour in wanted if flavour in present]:
        return usable
    if able == ["rtx"]:
        raise UnavailableError(f"{why} needs TensorRT-RTX. Run {install_command('rtx')}.")
    if wish:
        raise UnavailableError(f"{TITLES[wish]} is not installed. Run {install_command(wish)}.")
    raise UnavailableError(
        f"No TensorRT is installed. Run {install_command('tensorrt')}, "
        f"or {install_command('rtx')} for an RTX card."
    )


def first_usable(flavours: Sequence[str]) -> "TensorRT":
    """Load the first flavour that works, and say so if one is passed over."""
    for flavour in flavours[:-1]:
        try:
            return load_tensorrt(flavour)
        except UnavailableError as error:
            log.warning("%s Trying the next flavour.", error)
    return load_tensorrt(flavours[-1])


@functools.cache
def load_tensorrt(flavour: str) -> "TensorRT":
    try:
        module = importlib.import_module(MODULES[flavour])
    except (ImportError, OSError) as error:
        raise UnavailableError(
            f"{TITLES[flavour]} cannot be loaded ({error}). Run {install_command(flavour)}."
        ) from error
    return TensorRT(flavour, module)


class TensorRT:
    """A loaded TensorRT module, with the process's one logger."""

    def __init__(self, flavour: str, api: Any) -> None:
        self.flavour, self.api = flavour, api
        self.version: str = getattr(api, "__version__", "of unknown version")
        self.title = f"{TITLES[flavour]} {self.version}"
        if not hasattr(api, "ExecutionContextAllocationStrategy"):
            raise UnavailableError(
                f"{self.title} is too old: trtsmith needs TensorRT 10 or later, or TensorRT-RTX. "
                "Upgrade it, or use `trtsmith export --for-tensorrt` and trtexec."
            )
        self._errors: collections.deque[str] = collections.deque(maxlen=8)
        self.alarms: collections.deque[str] = collections.deque(maxlen=8)  # See WRONG_ENGINE.
        self.logger = _make_logger(api, self._errors, self.alarms)
        self.builds_without_gpu = hasattr(api, "ComputeCapability")
        self.compiles_at_run_time = hasattr(api, "IRuntimeCache")
        # RTX 1.8 brought this method, and the promise that threads may share a kernel cache.
        self.compiles_side_by_side = hasattr(
            getattr(api, "IRuntimeCache", None), "has_unserialized_changes"
        )
        self.updates_in_place = hasattr(api.ICudaEngine, "get_aliased_input_tensor")
        # Used while it exists: 10.0 has no other, and its successor is reported to crash 10.7.
        self._first_memory_api = hasattr(api.ICudaEngine, "device_memory_size")
        if (start := getattr(api, "init_libnvinfer_plugins", None)) and not start(self.logger, ""):
            log.debug("%s has no standard plugins.", self.title)

    def take_errors(self) -> str:
        """Return what TensorRT has logged as errors since the last call."""
        messages = []
        with contextlib.suppress(IndexError):
            while True:
                messages.append(self._errors.popleft())
        fatal = [message for message in messages if "Skipping tactic" not in message]
        return " ".join(dict.fromkeys(fatal or messages))

    def describe(self, name: str, dtype: Any, shape: Any) -> TensorSpec:
        axes = tuple(None if size < 0 else size for size in shape)
        load_dtype(kind := _DTYPES.get(dtype.name, dtype.name.lower()))
        return TensorSpec(name, kind, axes)

    def create_network(self, builder: Any, for_dla: bool = False) -> Any:
        """Make a strongly typed network: opt-in on TensorRT 10, and the only kind since.

        TensorRT 10 puts only the other kind on a DLA.
        """
        flag = getattr(self.api.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        return builder.create_network(0 if flag is None or for_dla else 1 << int(flag))

    def known_targets(self) -> list[str]:
        names = self.api.ComputeCapability.__members__ if self.builds_without_gpu else ()
        return [name.lower() for name in names if name.startswith("SM")]

    def set_targets(self, config: Any, targets: Sequence[str]) -> None:
        if unknown := [target for target in targets if target not in self.known_targets()]:
            raise InputError(
                f"{self.title} has no target {unknown[0]!r}. "
                f"Choose from {', '.join([*self.known_targets(), PORTABLE])}."
            )
        config.num_compute_capabilities = len(targets)
        for index, target in enumerate(targets):
            capability = getattr(self.api.ComputeCapability, target.upper())
            if not config.set_compute_capability(capability, index):
                raise InputError(f"{self.title} refused the target {target}. Build it separately.")

    def can_capture(self, context: Any, stream: int) -> bool:
        """Ask RTX. Its REQUIRE_USER_ALLOCATION flag would promise more, but crashes 1.6.1."""
        return not hasattr(context, "is_stream_capturable") or context.is_stream_capturable(stream)

    def aliased_input(self, engine: Any, output: str) -> str | None:
        """Name the input that must have this output's address, as a cache updated in place."""
        return engine.get_aliased_input_tensor(output) if self.updates_in_place else None

    def shorten_markers(self, engine: Any, context: Any) -> None:
        """Spare each launch of TensorRT proper the detailed NVTX markers. The names stay."""
        levels = self.api.ProfilingVerbosity
        if self.flavour != "rtx" and engine.profiling_verbosity == levels.DETAILED:
            context.nvtx_verbosity = levels.LAYER_NAMES_ONLY

    def scratch_size(self, engine: Any) -> int:
        return engine.device_memory_size if self._first_memory_api else engine.device_memory_size_v2

    def give_scratch(self, context: Any, address: int, size: int) -> None:
        if self._first_memory_api:
            context.device_memory = address
        else:
            context.set_device_memory(address, size)

    def context_settings(self, engine: Any) -> tuple[Any, Any]:
        """Return what makes contexts on scratch memory of ours, and RTX's kernel cache."""
        own_memory = self.api.ExecutionContextAllocationStrategy.USER_MANAGED
        if not self.compiles_at_run_time:
            return own_memory, None
        config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(own_memory)
        # A graph captured under the lazy strategy would keep the slow fallback kernels for good.
        strategies = self.api.DynamicShapesKernelSpecializationStrategy
        config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
        return config, config.create_runtime_cache()


def _make_logger(api: Any, errors: collections.deque[str], alarms: collections.deque[str]) -> Any:
    class Logger(api.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if severity.name in ("INTERNAL_ERROR", "ERROR"):
                errors.append(message.strip())
            elif severity.name == "WARNING" and WRONG_ENGINE.search(message):
                alarms.append(message.strip())
            if severity.name != "VERBOSE":
                log.debug("TensorRT %s: %s", severity.name, message)

    return Logger()
