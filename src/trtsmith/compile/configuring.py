"""Tells TensorRT's builder the settings, and refuses those that it cannot honour."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from trtsmith.core.cache import CacheEntry
from trtsmith.core.resources import free_memory
from trtsmith.core.staging import write_atomically
from trtsmith.errors import BuildError, InputError, UnavailableError
from trtsmith.formats.options.groups import BuilderSettings
from trtsmith.formats.options.kinds import PORTABLE
from trtsmith.runtime.cuda import Gpu
from trtsmith.runtime.tensorrt.flavour import TensorRT

log = logging.getLogger(__name__)

_NOT_ON_RTX = {
    "--no-tf32": "It always computes FP32 products in TF32.",
    "--hardware-compatible": "Its plans are portable by default: see --target.",
    "--version-compatible": "It has no lean runtime to put in a plan.",
    "--timing-cache": "It times no kernels.",
    "--dla": "It does not run on a Jetson.",
}


@dataclass(frozen=True)
class Extras:
    """What a builder is given beside its settings. No manifest holds these."""

    timing_cache: Path | None = None
    hook: bytes | None = None  # The user's function, pickled by this program for its child.

    @classmethod
    def of(cls, timing_cache: Any, hook: Any) -> "Extras":
        try:
            pickled = hook and cloudpickle.dumps(hook)
        except Exception as error:
            raise InputError(
                "`configure` runs in the builder's own process, and cannot be sent there: "
                f"{error}. Create such objects inside the function."
            ) from error
        return cls(Path(timing_cache).absolute() if timing_cache else None, pickled)


def require_support(trt: TensorRT, builder: Any, settings: BuilderSettings, extras: Extras) -> None:
    asked = {
        "--no-tf32": settings.tf32 is False,
        "--hardware-compatible": settings.hardware_compatible,
        "--version-compatible": settings.version_compatible,
        "--timing-cache": extras.timing_cache,
        "--dla": settings.dla is not None,
    }
    for flag, why in _NOT_ON_RTX.items():
        if asked[flag] and trt.flavour == "rtx":
            raise UnavailableError(
                f"{trt.title} cannot honour {flag}. {why} Leave that out, or build with TensorRT "
                "proper."
            )
    if settings.dla is not None and not 0 <= settings.dla < (cores := builder.num_DLA_cores):
        raise UnavailableError(
            f"This machine has {cores} DLA cores, and so no core {settings.dla}. Leave out --dla"
            + (f", or choose one from 0 to {cores - 1}." if cores else ".")
        )


def configure(
    trt: TensorRT, builder: Any, settings: BuilderSettings, gpu: Gpu | None = None
) -> Any:
    api, config = trt.api, builder.create_builder_config()
    config.profiling_verbosity = api.ProfilingVerbosity.DETAILED  # Keeps the node names.
    workspace = settings.workspace
    if workspace is None and gpu and gpu.integrated:  # The default is all of the machine's memory.
        workspace = free_memory() // 2
    if workspace is not None:
        config.set_memory_pool_limit(api.MemoryPoolType.WORKSPACE, workspace)
    if settings.optimization_level is not None:
        config.builder_optimization_level = settings.optimization_level
    if settings.aux_streams is not None:
        config.max_aux_streams = settings.aux_streams
    if not settings.edge_masks:
        masks = 1 << int(api.TacticSource.EDGE_MASK_CONVOLUTIONS)
        config.set_tactic_sources(config.get_tactic_sources() & ~masks)
    # What is kept wide needs all of its digits. RTX has the flag too, but does not honour it.
    if trt.flavour != "rtx" and not settings.tf32:
        config.clear_flag(api.BuilderFlag.TF32)
    for wanted, flag in (
        (settings.refit, api.BuilderFlag.REFIT),
        (settings.strip_weights, api.BuilderFlag.STRIP_PLAN),
        (settings.sparsity, api.BuilderFlag.SPARSE_WEIGHTS),
        (settings.version_compatible, api.BuilderFlag.VERSION_COMPATIBLE),
        (settings.dla is not None, api.BuilderFlag.GPU_FALLBACK),
    ):
        if wanted:
            config.set_flag(flag)
    if settings.hardware_compatible:
        config.hardware_compatibility_level = api.HardwareCompatibilityLevel.AMPERE_PLUS
    if settings.dla is not None:
        config.default_device_type, config.DLA_core = api.DeviceType.DLA, settings.dla
    if settings.targets and settings.targets != (PORTABLE,):
        trt.set_targets(config, settings.targets)
    return config


def place_on_dla(trt: TensorRT, config: Any, network: Any) -> tuple[str, ...]:
    """Allow the types that a DLA computes in, and say how much of the network it takes."""
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    if hasattr(trt.api.BuilderFlag, "FP16"):  # Up to TensorRT 10, a DLA goes by these flags.
        config.set_flag(trt.api.BuilderFlag.FP16)
        if any(layer.type.name == "QUANTIZE" for layer in layers):
            config.set_flag(trt.api.BuilderFlag.INT8)
    if not (taken := sum(map(config.can_run_on_DLA, layers))):
        raise BuildError(
            "The DLA can run no layer of this model. It needs fixed shapes, and FP16 or INT8. "
            "Change those, or leave out --dla."
        )
    return (f"The DLA can take {taken} of the {len(layers)} layers. The GPU runs the others.",)


def call_hook(extras: Extras, config: Any) -> None:
    try:
        if extras.hook:
            cloudpickle.loads(extras.hook)(config)
    except Exception as error:
        raise InputError(
            f"Your `configure` raised {type(error).__name__}: {error}. Mend it, or leave it out."
        ) from error


@contextlib.contextmanager
def timing_cache(trt: TensorRT, config: Any, gpu: Gpu | None, file: Path | None) -> Iterator[None]:
    """Reuse the layer timings of earlier builds. RTX times nothing, and so has none."""
    if trt.builds_without_gpu or gpu is None:
        yield
        return
    entry = CacheEntry("timings", trt.version, gpu.name)
    stored = (file.read_bytes() if file.is_file() else None) if file else entry.read()
    for content in (stored or b"", b""):
        cache = config.create_timing_cache(content)
        if cache is not None and config.set_timing_cache(cache, False):
            break
        if file:  # It is the user's, and would be overwritten.
            raise InputError(
                f"'{file}' is no timing cache for {trt.title} on this GPU: {trt.take_errors()} "
                "Name another file."
            )
        log.debug("The timing cache was not accepted: %s", trt.take_errors())
    yield
    if (cache := config.get_timing_cache()) is not None and (blob := cache.serialize()):
        if file:
            write_atomically(file, bytes(blob))
        else:
            entry.write(bytes(blob))
