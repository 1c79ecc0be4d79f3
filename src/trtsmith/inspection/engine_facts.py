"""What `inspect` says of an engine."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtsmith.artifact.manifest import stored_profiles, stored_specs
from trtsmith.artifact.planfile import PlanFile
from trtsmith.compile.builder import Builder
from trtsmith.compile.settings import Settings
from trtsmith.core.cuda import find_gpu
from trtsmith.core.shapes import Profile, resolve_profiles
from trtsmith.core.tensors import TensorSpec
from trtsmith.core.units import size_in_words
from trtsmith.errors import InputError, TrtsmithError
from trtsmith.graph.describe import input_specs, precision_of
from trtsmith.graph.tidy import tidy
from trtsmith.inspection.experiments import measure_remedies
from trtsmith.runtime.isolated import IsolatedEngine
from trtsmith.size.accounting import MEASURED, Part, Size, account
from trtsmith.size.anatomy import Anatomy, dissect
from trtsmith.stages.inputs import Inputs
from trtsmith.stages.rebuilding import float_graph, open_as_built, recorded_source
from trtsmith.steps.pixel_inputs import ImageInputs
from trtsmith.tensorrt.flavour import PORTABLE, TITLES
from trtsmith.tensorrt.layers import Layer
from trtsmith.tensorrt.plugins import plugin_files


@dataclass(frozen=True)
class EngineFacts:
    path: Path
    flavour: str
    version: str
    targets: tuple[str, ...]
    precision: str
    loads_here: bool
    load_error: str | None
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    profiles: tuple[Profile, ...]
    device_memory_bytes: int | None  # The scratch memory of one stream, beside the weights.
    layers: tuple[Layer, ...]
    list_layers: bool = dataclasses.field(metadata={"json": False})
    size: Size
    metadata: dict[str, Any] | None
    notes: tuple[str, ...]
    kind: str = "engine"

    @property
    def is_ready(self) -> bool:
        return self.loads_here

    @property
    def verdict(self) -> str:
        return "The engine loads here" if self.loads_here else "The engine does not load here"

    def summary(self) -> list[str]:
        targets = ", ".join(self.targets) or "targets that it does not state"
        scratch = f"It needs {size_in_words(self.device_memory_bytes)} of device memory a stream."
        return [
            f"{TITLES[self.flavour]} {self.version} for {targets}, in {self.precision} precision",
            self.load_error or scratch,
        ]


def engine_facts(
    path: Path, given: Inputs, source: Any, experiments: bool, list_layers: bool
) -> EngineFacts:
    plan = PlanFile.read(path)
    manifest, anatomy, notes = plan.manifest, dissect(plan.content), list[str]()
    layers, memory, load_error = tuple[Layer, ...](), None, None
    try:
        with IsolatedEngine(path, plugin_files(given.plugins)) as engine:
            inputs, outputs, profiles = engine.inputs, engine.outputs, engine.profiles
            layers, memory = engine.layers()
    except TrtsmithError as error:
        load_error = str(error)
        inputs, outputs, profiles = _unloaded(manifest, anatomy, notes)
    graph, profiles = _source_graph(source, manifest, profiles, given)
    precision = manifest["precision"] if manifest else precision_of(graph) if graph else "unknown"
    size = account(len(plan.content), anatomy, graph, precision, layers)
    if ahead := path.stat().st_size - size.total_bytes:
        part = Part("metadata", ahead, MEASURED, "the JSON ahead of the plan")
        size = dataclasses.replace(
            size, total_bytes=size.total_bytes + ahead, parts=(part, *size.parts)
        )
    if experiments:
        size = _with_experiments(size, plan, graph, profiles, given, notes)
    elif graph is None:
        notes.append("Give --source to compare the stored weights with the model's.")
    return EngineFacts(
        path=path,
        flavour=plan.flavour,
        version=manifest["tensorrt"]["version"] if manifest else plan.version,
        targets=tuple(map(str, manifest["targets"])) if manifest else anatomy.targets,
        precision=precision,
        loads_here=load_error is None,
        load_error=load_error,
        inputs=inputs,
        outputs=outputs,
        profiles=profiles,
        device_memory_bytes=memory,
        layers=layers,
        list_layers=list_layers,
        size=size,
        metadata=plan.metadata,
        notes=tuple(notes),
    )


def _unloaded(
    manifest: dict[str, Any] | None, anatomy: Anatomy, notes: list[str]
) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...], tuple[Profile, ...]]:
    if manifest:
        return (
            stored_specs(manifest, "inputs"),
            stored_specs(manifest, "outputs"),
            stored_profiles(manifest),
        )
    notes.append(
        "Its ranges can be read only where it loads. Inputs and outputs are those that the plan's "
        "text shows."
    )
    return anatomy.inputs, anatomy.outputs, ()


def _source_graph(
    model: Any, manifest: dict[str, Any] | None, profiles: tuple[Profile, ...], given: Inputs
) -> tuple[ir.Model | None, tuple[Profile, ...]]:
    """Also the profiles, which the user's options give if the engine cannot."""
    with contextlib.ExitStack() as stack:
        if manifest:
            if model is None:
                source = recorded_source(manifest, profiles, stack)
            else:
                source = open_as_built(model, manifest, profiles, given, stack)
            return float_graph(source, manifest, profiles) if source else None, profiles
        if model is None:
            return None, profiles
        source = stack.enter_context(given.open(model, ImageInputs()))
        if not profiles and (given.shapes or given.batch or source.framework):
            profiles = resolve_profiles(source.inputs, given.shapes, given.batch)
        return tidy(source.graph(profiles, source.exporters[0]), profiles), profiles


def _with_experiments(
    size: Size,
    plan: PlanFile,
    graph: ir.Model | None,
    profiles: Sequence[Profile],
    given: Inputs,
    notes: list[str],
) -> Size:
    if graph is None:
        raise InputError("--experiments builds the engine again. Name its model with --source.")
    profiles = profiles or resolve_profiles(input_specs(graph), None, None)
    stored = plan.manifest["targets"] if plan.manifest and plan.flavour == "rtx" else ()
    settings = Settings(
        targets=tuple(target for target in stored if target != PORTABLE),
        flavour=plan.flavour,
        plugins=plugin_files(given.plugins),
        values=given.as_built(plan.manifest).value_ranges(input_specs(graph)),
    )
    with Builder(settings, find_gpu()) as builder:
        base, remedies = measure_remedies(builder, graph, plan.manifest, profiles)
        notes.append(
            f"Built again unchanged with {builder.toolchain.title}, the plan has {base:,} bytes. "
            "The savings are from that."
        )
    return dataclasses.replace(size, remedies=tuple(remedies))
