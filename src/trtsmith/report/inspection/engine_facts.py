"""What `inspect` says of an engine."""

import contextlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtsmith.core.shapes import Profile, resolve_profiles
from trtsmith.core.tensors import TensorSpec
from trtsmith.core.units import size_in_words
from trtsmith.errors import TrtsmithError
from trtsmith.formats.options.commands import InspectSpec
from trtsmith.formats.options.precisions import mix_in_words
from trtsmith.formats.planfile import PlanFile
from trtsmith.formats.tensorrt_versions import TITLES
from trtsmith.frontends.hub.opening import resolve
from trtsmith.frontends.sources.opening import open_source
from trtsmith.graph.describe import precision_of
from trtsmith.graph.tidy import tidy
from trtsmith.prepare.replay import open_as_built, recorded_graph, recorded_source
from trtsmith.report.inspection.experiments import measure_remedies
from trtsmith.report.size.accounting import MEASURED, Part, Size, account
from trtsmith.report.size.anatomy import dissect
from trtsmith.runtime.isolated import IsolatedEngine
from trtsmith.runtime.tensorrt.layers import Layer
from trtsmith.tasks.data.dataset import open_dataset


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
    list_layers: bool = field(metadata={"json": False})
    size: Size
    metadata: dict[str, Any] | None
    notes: tuple[str, ...]
    narrow_share: float | None = None  # Of the arithmetic, in that precision.
    kind: str = "engine"

    @property
    def is_ready(self) -> bool:
        return self.loads_here

    @property
    def verdict(self) -> str:
        return "The engine loads here" if self.loads_here else "The engine does not load here"

    def summary(self) -> list[str]:
        targets = ", ".join(self.targets) or "targets that it does not state"
        mix = mix_in_words(self.precision, self.narrow_share).replace(
            "unknown", "unknown precision"
        )
        scratch = f"It needs {size_in_words(self.device_memory_bytes)} of device memory a stream."
        return [
            f"{TITLES[self.flavour]} {self.version} for {targets}, in {mix}",
            self.load_error or scratch,
        ]


def engine_facts(path: Path, given: InspectSpec) -> EngineFacts:
    plan = PlanFile.read(path)
    manifest, anatomy, notes = plan.manifest, dissect(plan.content), list[str]()
    layers, memory, load_error = tuple[Layer, ...](), None, None
    try:
        with IsolatedEngine(path, given.plugins) as engine:
            inputs, outputs, profiles = engine.inputs, engine.outputs, engine.profiles
            layers, memory = engine.layers()
    except TrtsmithError as error:
        load_error = str(error)
        inputs, outputs = (manifest or anatomy).inputs, (manifest or anatomy).outputs
        profiles = manifest.all_profiles if manifest else ()
        if not manifest:
            notes.append(
                "Its ranges can be read only where it loads. Inputs and outputs are those that "
                "the plan's text shows."
            )
    graph, profiles = _source_graph(plan, profiles, given)
    precision = manifest.precision if manifest else precision_of(graph) if graph else "unknown"
    size = account(len(plan.content), anatomy, graph, precision, layers)
    if ahead := path.stat().st_size - size.total_bytes:
        part = Part("metadata", ahead, MEASURED, "the JSON ahead of the plan")
        size = replace(size, total_bytes=size.total_bytes + ahead, parts=(part, *size.parts))
    if given.experiments:
        remedies, note = measure_remedies(plan, graph, profiles, given)
        size = replace(size, remedies=remedies)
        notes.append(note)
    elif graph is None:
        notes.append("Give --source to compare the stored weights with the model's.")
    return EngineFacts(
        path=path,
        flavour=plan.flavour,
        version=manifest.tensorrt.version if manifest else plan.version,
        targets=manifest.targets if manifest else anatomy.targets,
        precision=precision,
        loads_here=load_error is None,
        load_error=load_error,
        inputs=inputs,
        outputs=outputs,
        profiles=profiles,
        device_memory_bytes=memory,
        layers=layers,
        list_layers=given.nodes,
        size=size,
        metadata=plan.metadata,
        notes=tuple(notes),
        narrow_share=manifest.narrow_share if manifest else None,
    )


def _source_graph(
    plan: PlanFile, profiles: tuple[Profile, ...], given: InspectSpec
) -> tuple[ir.Model | None, tuple[Profile, ...]]:
    """Return the graph, and the profiles, which the options give if the engine cannot."""
    (model, given), manifest = resolve(given.source, given), plan.manifest
    with contextlib.ExitStack() as stack:
        if manifest:
            if model is None:
                source = recorded_source(manifest, plan.path, stack)
            else:
                data = open_dataset(given, given, manifest)
                source = open_as_built(model, manifest, given, stack, data)
            return recorded_graph(source, manifest) if source else None, profiles
        if model is None:
            return None, profiles
        source = stack.enter_context(
            open_source(model, given, open_dataset(given, given), widen=False)
        )
        if not profiles and (given.shapes or given.batch or source.framework):
            profiles = resolve_profiles(source.inputs, given.shapes, given.batch)
        return tidy(source.export(profiles, source.exporters[0]).model, profiles), profiles
