import itertools
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any

from trtsmith.api.load import load
from trtsmith.core.files import PathLike, existing_file
from trtsmith.core.shapes import Profile, batched_inputs, choose_profile, corner, resolve_profiles
from trtsmith.core.state import with_state
from trtsmith.core.tensors import TensorSpec, some_names, state_of
from trtsmith.errors import InputError
from trtsmith.formats import generation
from trtsmith.formats.bundle import Index, is_bundle, read_bundle, write_bundle
from trtsmith.formats.options.commands import PackageSpec
from trtsmith.formats.options.options import takes
from trtsmith.formats.padding import spells_a_count
from trtsmith.formats.planfile import (
    PlanFile,
    engine_files,
    is_plan,
    samples_path,
    time_saving_files,
    weights_path,
)
from trtsmith.formats.processor_file import carried_processor, processor_path, read_processor
from trtsmith.formats.records import PluginRecord
from trtsmith.graph.describe import input_specs, output_specs
from trtsmith.graph.io import read_model, without_remarks, write_model
from trtsmith.graph.tidy import tidy
from trtsmith.publish.triton.config import Served, config_text, for_answers
from trtsmith.publish.triton.repository import new_version
from trtsmith.runtime.isolated import IsolatedEngine
from trtsmith.runtime.onnxruntime.runner import OnnxRunner
from trtsmith.runtime.onnxruntime.sessions import users_graph
from trtsmith.runtime.trust import HOST_CODE
from trtsmith.tasks.data.items import require_items
from trtsmith.tasks.data.noise import Noise
from trtsmith.verification.recorder import Recorder
from trtsmith.verification.without_source import samples_of

_Specs = Sequence[TensorSpec]
_UNBATCHED = "Requests are not batched, as the samples are not known to be independent"


@dataclass(frozen=True)
class PackageResult:
    path: Path  # The new version's folder.
    name: str
    version: int
    backend: str
    max_batch_size: int
    notes: tuple[str, ...]


@takes(PackageSpec)
def package(model: PathLike, triton: PathLike, **options: Any) -> PackageResult:
    """Add an engine, an ONNX file or a bundle to a model repository of Triton Inference Server.

    Requests for an ONNX file are batched only if `export` wrote it, or its ranges are given.
    """
    path = Path(model) if is_bundle(model) else existing_file(model, "model")
    spec, index = PackageSpec.of(options), read_bundle(path) if is_bundle(model) else None
    name = path.stem if spec.name is None else spec.name
    if not re.fullmatch(r"\w[\w .-]*", name):
        raise InputError(f"{name!r} cannot name a folder. Give --name some letters and digits.")
    if spec.instances < 1 or spec.queue_microseconds < 0:
        raise InputError("Give at least 1 instance, and a waiting time from 0 up.")
    plan = PlanFile.read(path) if not index and is_plan(path) else None
    if (plan or index) and (spec.shapes or spec.batch):
        kind = "An engine" if plan else "A bundle"
        raise InputError(f"{kind} has its own ranges. Leave out --shape and --batch.")
    answers = spec.answers or bool(index and index.task == generation.TASK)
    if index:
        served, notes = _bundle(path, index, spec)
    else:
        served, notes = _engine(plan, answers) if plan else _graph(path, spec)
    if answers and not index:
        _require_items(served, plan, path)
        served, notes = (
            for_answers(served.on_gpu),
            [n for n in notes if not n.startswith(_UNBATCHED)],
        )
    if state := some_names(state_of(served.inputs)):
        notes.append(f"The server keeps no state: each request passes {state}, and gets it back.")
    has_engines = plan or (index and any(map(is_plan, index.models_in(path).values())))
    config = config_text(name, served, spec.instances, spec.queue_microseconds)
    with new_version(Path(triton, name), config) as version:
        if served.backend == "python":
            backend = resources.files("trtsmith.publish.triton") / (
                "answers.py" if answers else "model.py"
            )
            (version.folder / "model.py").write_bytes(backend.read_bytes())
            needs = "trtsmith, and the same TensorRT" if has_engines else "trtsmith"
            notes.append(f"The server's Python needs {needs}.")
        if plan:
            suffix = "engine" if served.backend == "python" else "plan"
            notes += _copy_engine(plan, version.folder / f"model.{suffix}")
        elif index:
            beside = [path / each for each in index.files]
            write_bundle(version.folder / "model.bundle", index.models_in(path), index.task, beside)
        else:
            write_model(without_remarks(read_model(path)), version.folder / "model.onnx")
    found = served.backend, served.max_batch_size, (*notes, *version.notes)
    return PackageResult(version.folder, name, version.number, *found)


def _bundle(folder: Path, index: Index, spec: PackageSpec) -> tuple[Served, list[str]]:
    """One that generates always takes items, and gives answers."""
    plans = [PlanFile.read(each) for each in index.models_in(folder).values() if is_plan(each)]
    on_gpu, notes = spec.gpu or bool(plans), list[str]()
    if not all(each.manifest and each.manifest.verification["engine_executed"] for each in plans):
        notes.append(
            "Its engines have never been executed. Run `trtsmith verify SOURCE` with the bundle on "
            "the server's kind of GPU first."
        )
    if index.task == generation.TASK:
        own = generation.read_generation(folder)
        return for_answers(on_gpu), [own.limits_in_words, *own.notes, *notes]
    with load(folder) as chain:
        if spec.answers:
            require_items(chain._processor, chain.inputs, "Leave out --answers.")
            return for_answers(on_gpu), notes
        largest = 0
        if chain._verified and chain._verified.independent_samples:
            largest = _largest_batch(chain.inputs, chain.outputs, chain.profiles, is_native=False)
        notes += [] if largest else [f"{_UNBATCHED}."]
        return Served("python", chain.inputs, chain.outputs, largest, on_gpu), notes


def _engine(plan: PlanFile, in_python: bool) -> tuple[Served, list[str]]:
    manifest, native, largest, notes = (
        plan.manifest,
        plan.flavour == "tensorrt" and not in_python,
        0,
        [],
    )
    if native and _has_counts(plan):
        native = False
        notes.append(
            "The plan has further outputs that trtsmith must check, so Triton's Python backend is "
            "used."
        )
    if manifest:
        inputs, outputs, profiles = manifest.inputs, manifest.outputs, manifest.all_profiles
        inputs = with_state(inputs, outputs, manifest.state)
        native = native and not manifest.stripped_weights
        if manifest.independent_samples:
            largest = _largest_batch(inputs, outputs, profiles, native)
    else:
        with IsolatedEngine(plan.path) as engine:
            inputs, outputs, profiles = engine.inputs, engine.outputs, engine.profiles
    if native and any(not spec.shape for spec in (*inputs, *outputs)):
        native = False
        notes.append(
            "Triton's TensorRT backend cannot pass a scalar, so its Python backend is used."
        )
    if manifest and manifest.builder and manifest.builder.version_compatible:
        how = "--backend-config=tensorrt,version-compatible=true" if native else f"{HOST_CODE}=1"
        notes.append(f"Start the server with {how}.")
    if not largest:
        notes.append(f"{_UNBATCHED}, or the range of axis 0 does not allow it.")
    if manifest and manifest.plugins:
        how = "--backend-config=tensorrt,plugins=LIBRARY" if native else f"{HOST_CODE}=1"
        notes.append(f"The engine needs plugins. If you trust them, start the server with {how}.")
    backend, shapes = "tensorrt" if native else "python", manifest.values if manifest else {}
    return Served(backend, inputs, outputs, largest, True, _reachable(profiles), shapes), notes


def _has_counts(plan: PlanFile) -> bool:
    """Triton's own backend refuses a config that lacks an output, and would check no count."""
    if manifest := plan.manifest:
        decoding = manifest.steps and manifest.steps.decoding
        if manifest.padded or manifest.bounds or (decoding and decoding.max_candidates):
            return True
    return spells_a_count(plan.content)  # Its source may have been padded already.


def _require_items(served: Served, plan: PlanFile | None, path: Path) -> None:
    if not plan:
        processor = carried_processor(read_model(path).metadata_props)
    elif digest := plan.manifest and plan.manifest.processor_sha256:
        processor = read_processor(plan.path, digest)
    else:
        processor = None
    require_items(processor, served.inputs, "Leave out --answers.")


def _reachable(profiles: Sequence[Profile]) -> list[int]:
    """List the profiles that Triton can choose: it takes the first with the nearest optimum."""

    def is_shadowed(index: int) -> bool:
        own = corner(profiles[index], "opt")
        exact = corner(profiles[index], "min") == corner(profiles[index], "max")
        return exact and any(corner(earlier, "opt") == own for earlier in profiles[:index])

    return [index for index in range(len(profiles)) if not is_shadowed(index)]


def _graph(path: Path, spec: PackageSpec) -> tuple[Served, list[str]]:
    model = read_model(path)
    inputs, outputs, largest = input_specs(model), output_specs(tidy(model)), 0
    with users_graph(is_source=False):
        runner = OnnxRunner(model, path, literal=False).as_exported()  # As the server will.
    if verified := runner._verified:
        if spec.shapes or spec.batch:
            asked = resolve_profiles(inputs, spec.shapes, spec.batch, verified.profiles[0])
            for profile, end in itertools.product(asked, ("min", "max")):
                choose_profile(verified.profiles, corner(profile, end))
        else:
            asked = verified.profiles
        if verified.independent_samples:
            largest = _largest_batch(inputs, outputs, asked, is_native=False)
    elif spec.shapes or spec.batch:
        profiles = resolve_profiles(inputs, spec.shapes, spec.batch)
        recording = Recorder(runner, profiles, Noise(inputs, model)).record()
        if recording.independent and not any(recording.axes.values()):
            largest = _largest_batch(inputs, outputs, profiles, is_native=False)
    untested = "" if verified or spec.shapes or spec.batch else " With --batch, that is tested."
    notes = [] if largest else [f"{_UNBATCHED}.{untested}"]
    return Served("python", inputs, outputs, largest, spec.gpu), notes


def _largest_batch(
    inputs: _Specs, outputs: _Specs, profiles: Sequence[Profile], is_native: bool
) -> int:
    """Return 0 unless the batch is axis 0 of everything.

    Only our runtime pads a short batch, or splits one that is too large for its samples' size.
    """
    if len(batched_inputs(profiles)) != len(inputs) or not inputs:
        return 0
    lead = inputs[0].shape[0]
    if any(lead in spec.shape[1:] and spec.shape[0] != lead for spec in outputs):
        return 0
    ranges = [profile[inputs[0].name][0] for profile in profiles]
    if not is_native:
        return max(each.max for each in ranges)
    if min(each.min for each in ranges) > 1:
        return 0
    pairs = list(zip(ranges, profiles, strict=True))
    taking = [[batch for batch, p in pairs if _covers(p, each)] for each in profiles]
    largest = min(max(batch.max for batch in batches) for batches in taking)
    in_a_gap = (
        batch.max < largest and not any(b.min <= batch.max + 1 <= b.max for b in batches)
        for batches in taking
        for batch in batches
    )
    return 0 if any(in_a_gap) else largest  # Triton may join requests to any size up to it.


def _covers(profile: Profile, other: Profile) -> bool:
    """Tell whether it takes all the sizes of the other's samples."""
    axes = (pair for n in profile for pair in zip(profile[n][1:], other[n][1:], strict=True))
    return all(own.min <= theirs.min and theirs.max <= own.max for own, theirs in axes)


def _copy_engine(plan: PlanFile, target: Path) -> list[str]:
    """Copy it with what it needs to load. Return notes."""
    target.write_bytes(plan.content)
    for file, copy in zip(time_saving_files(plan.path), time_saving_files(target), strict=True):
        if file.is_file():
            shutil.copyfile(file, copy)
    if not (manifest := plan.manifest):
        return []
    plugins = list[PluginRecord]()
    for entry, library in zip(manifest.plugins, manifest.plugin_files(plan.path), strict=True):
        copy = target.with_name(library.name)
        if copy.exists() or copy in engine_files(target):
            copy = target.with_name(f"plugin_{len(plugins)}_{copy.name}")
        shutil.copyfile(library, copy)
        plugins.append(replace(entry, path=copy.name))
    manifest.write_for_shipping(target, plugins=plugins)
    if manifest.processor_sha256 and processor_path(plan.path).exists():
        shutil.copyfile(processor_path(plan.path), processor_path(target))
    if manifest.stripped_weights:
        graph = weights_path(plan.path)
        shutil.copyfile(existing_file(graph, "engine's weight file"), weights_path(target))
        if (data := Path(f"{graph}.data")).exists():
            raise InputError(
                f"A stripped engine with '{data}' cannot be moved. Build it unstripped."
            )
    return [] if manifest.verification["engine_executed"] else [_copy_samples(plan, target)]


def _copy_samples(plan: PlanFile, target: Path) -> str:
    """Let the server prove an engine that has never been executed, unless that ships data."""
    assert plan.manifest is not None
    asked = "--store-samples" in plan.manifest.command  # Earlier releases stored data unasked.
    is_there = plan.manifest.samples_sha256 and samples_path(plan.path).exists()
    if is_there and (asked or not samples_of(plan.path, plan.manifest).reference.real_samples):
        shutil.copyfile(samples_path(plan.path), samples_path(target))
        return (
            "The engine has never been executed. The server runs its stored samples at the first "
            "load, and refuses it if they miss."
        )
    return (
        "The engine has never been executed, and has no samples that may be shipped. Run "
        "`trtsmith verify` on the server's kind of GPU first."
    )
