"""The calls into TensorRT's parser and builder. They run in the builder's child process."""

import contextlib
import dataclasses
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trtsmith.compile.configuring import (
    Extras,
    call_hook,
    configure,
    place_on_dla,
    require_support,
    timing_cache,
)
from trtsmith.compile.plan import Plan, Toolchain
from trtsmith.core import commands
from trtsmith.core.files import writing
from trtsmith.core.progress import DETAIL
from trtsmith.core.shapes import Profile, ValueRanges
from trtsmith.errors import BuildError, UnavailableError
from trtsmith.formats.options.groups import BuilderSettings
from trtsmith.formats.options.kinds import PORTABLE
from trtsmith.runtime.cuda import Gpu
from trtsmith.runtime.tensorrt import flavour
from trtsmith.runtime.tensorrt.messages import (
    NEEDS_CONSTANT,
    Fault,
    ParseError,
    advice_for,
    cleaned,
)
from trtsmith.runtime.tensorrt.plugins import load_plugin

log = logging.getLogger(__name__)


def prepare(
    flavours: Sequence[str],
    settings: BuilderSettings,
    gpu: Gpu | None,
    plugins: tuple[Path, ...],
    extras: Extras,
) -> Toolchain:
    trt = flavour.first_usable(flavours)
    require_support(trt, builder := _create_builder(trt), settings, extras)
    call_hook(extras, configure(trt, builder, settings))
    default = PORTABLE
    # Portable plans leave out Turing, which has to be named.
    if gpu and (not trt.builds_without_gpu or gpu.target == "sm75"):
        default = gpu.target
    covered = settings.targets
    if covered == (PORTABLE,):
        covered = tuple(target for target in trt.known_targets() if target != "sm75")
    runs_here = gpu is not None and (not covered or gpu.target in covered)
    targets = settings.targets or (default,)
    return Toolchain(trt.flavour, trt.version, targets, runs_here, plugins, trt.updates_in_place)


def _create_builder(trt: flavour.TensorRT) -> Any:
    try:
        return trt.api.Builder(trt.logger)
    except (TypeError, RuntimeError) as error:
        raise UnavailableError(
            f"{trt.title} cannot start on this machine: {trt.take_errors() or error} "
            "Check that the driver is new enough for it, and that it supports this GPU."
        ) from error


def _parse(
    trt: flavour.TensorRT, graph: Path, plugins: Sequence[Path], for_dla: bool = False
) -> tuple[Any, Any, Any]:
    # The parser owns the weights, so it must live as long as the network.
    for path in plugins:
        load_plugin(trt, path)
    builder = _create_builder(trt)
    network = trt.create_network(builder, for_dla)
    parser = trt.api.OnnxParser(network, trt.logger)
    trt.take_errors()
    with _plainly_named(graph) as name:
        parsed = parser.parse_from_file(name)
    if not parsed:
        errors = map(parser.get_error, range(parser.num_errors))
        found = [Fault(e.node_name(), e.node_operator(), cleaned(e.desc())) for e in errors]
        raise ParseError.of(trt.title, found or [Fault("", "", cleaned(trt.take_errors()))])
    _allow_plain_attention(trt.api, network)
    return builder, network, parser


@contextlib.contextmanager
def _plainly_named(file: Path) -> Iterator[str]:
    """Give a path in ASCII, as on Windows the parser cannot open every other."""
    if str(file).isascii():
        yield str(file)
        return
    home = os.getcwd()
    os.chdir(file.parent)
    try:
        yield file.name
    finally:
        os.chdir(home)


def _allow_plain_attention(api: Any, network: Any) -> None:
    """Let the builder use several kernels for an Attention that it has no single one for."""
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.type.name == "ATTENTION_INPUT":
            layer.__class__ = api.IAttentionInputLayer  # The bindings give only the base class.
            layer.attention.decomposable = True


def faults(toolchain: Toolchain, graph: Path) -> tuple[Fault, ...]:
    try:
        _parse(flavour.load_tensorrt(toolchain.flavour), graph, toolchain.plugins)
    except ParseError as error:
        return error.faults
    return ()


def build(
    toolchain: Toolchain,
    graph: Path,
    settings: BuilderSettings,
    gpu: Gpu | None,
    profiles: tuple[Profile, ...],
    known_values: ValueRanges,
    destination: Path,
    extras: Extras,
) -> Plan:
    trt = flavour.load_tensorrt(toolchain.flavour)
    trt.alarms.clear()
    builder, network, _parser = _parse(trt, graph, toolchain.plugins, settings.dla is not None)
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    if trt.builds_without_gpu:
        settings = dataclasses.replace(settings, targets=toolchain.targets)
    config = configure(trt, builder, settings, gpu)
    notes = () if settings.dla is None else place_on_dla(trt, config, network)
    config.progress_monitor = monitor = _make_monitor(trt.api)
    values = _value_ranges(inputs, known_values)
    dynamic = [tensor.name for tensor in inputs if -1 in tuple(tensor.shape)]
    for ranges in profiles if dynamic or values else ():
        profile = builder.create_optimization_profile()
        for name in dynamic:
            profile.set_shape(name, *zip(*ranges[name], strict=True))
        for name, elements in values.items():
            profile.set_shape_input(name, *([axis[i] for axis in elements] for i in range(3)))
        if config.add_optimization_profile(profile) < 0:
            raise BuildError(f"{trt.title} refused a range: {trt.take_errors()} Check --shape.")
    with timing_cache(trt, config, gpu, extras.timing_cache):
        call_hook(extras, config)
        plan = builder.build_serialized_network(network, config)
    del monitor
    if plan is None:
        raise _build_failure(trt, settings, bool(dynamic or values))
    if trt.alarms:
        raise BuildError(
            f"{trt.title} warned that its engine differs from the graph: {cleaned(trt.alarms[0])}\n"
            "Change that in the model."
        )
    with writing(destination):
        destination.write_bytes(plan)
    taken, given = (
        tuple(trt.describe(t.name, t.dtype, t.shape) for t in side) for side in (inputs, outputs)
    )
    return Plan(destination, plan.nbytes, taken, given, profiles, values, notes)


def _value_ranges(inputs: list[Any], known: ValueRanges) -> ValueRanges:
    names = [tensor.name for tensor in inputs if tensor.is_shape_tensor]
    if name := next((name for name in names if name not in known), None):
        raise BuildError(
            f"The values of input {name!r} are used as a shape. Give their range, as in --values "
            f"{commands.quote(f'{name}=1,3,64:128:256')}; or one number for each, to freeze them."
        )
    return {name: known[name] for name in names}


def _make_monitor(api: Any) -> Any:
    totals: dict[str, int] = {}

    class Monitor(api.IProgressMonitor):
        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            totals[phase] = steps

        def step_complete(self, phase: str, step: int) -> bool:
            if phase in list(totals)[:2]:  # Deeper phases pass too quickly to be read.
                log.log(DETAIL, "%s: %d of %d", phase, step + 1, totals[phase])
            return True

        def phase_finish(self, phase: str) -> None:
            totals.pop(phase, None)

    return Monitor()


def _build_failure(trt: flavour.TensorRT, settings: BuilderSettings, has_range: bool) -> BuildError:
    said = cleaned(trt.take_errors())
    other = "Try another range, or a newer TensorRT." if has_range else "Try a newer TensorRT."
    advice = advice_for(said, has_range) or other
    if re.search(NEEDS_CONSTANT, said, re.I):
        advice = "It needs a constant. Fix the sizes, or freeze an input with --values NAME=..."
    if settings.workspace is not None:
        advice = (
            f"The workspace is limited to {settings.workspace / 2**20:.4g} MiB: "
            "raise --workspace, or leave it out."
        )
    return BuildError(
        f"{trt.title} could not build the engine: {said}\n{advice} --debug shows its log."
    )
