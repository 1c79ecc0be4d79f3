"""`package`."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtsmith import serving
from trtsmith.artifact.manifest import manifest_path, stored_profiles, stored_specs
from trtsmith.artifact.planfile import PlanFile, is_plan, weights_path
from trtsmith.core.files import PathLike, existing_file
from trtsmith.core.shapes import Profile, ShapesOption, batched_inputs, resolve_profiles
from trtsmith.core.tensors import TensorSpec
from trtsmith.data.noise import Noise
from trtsmith.errors import InputError
from trtsmith.graph.describe import input_specs, output_specs
from trtsmith.graph.io import read_model, write_model
from trtsmith.graph.tidy import tidy
from trtsmith.onnx_runtime.runner import OnnxRunner
from trtsmith.runtime.isolated import IsolatedEngine
from trtsmith.serving.config import Served, config_text
from trtsmith.serving.repository import new_version
from trtsmith.tensorrt.plugins import recorded_plugins
from trtsmith.verification.independence import samples_are_independent
from trtsmith.verification.reference import Suite

_UNBATCHED = "Requests are not batched, as the samples are not known to be independent"


@dataclass(frozen=True)
class PackageResult:
    path: Path  # The new version's folder.
    name: str
    version: int
    backend: str
    max_batch_size: int
    notes: tuple[str, ...]


def package(
    model: PathLike,
    triton: PathLike,
    *,
    name: str | None = None,
    instances: int = 1,
    queue_microseconds: int = 100,
    shapes: ShapesOption = None,
    batch: Any = None,
    gpu: bool = False,
) -> PackageResult:
    """Add an engine or an ONNX file to a model repository of Triton Inference Server.

    Args:
        name: The model's name there. By default, the file's.
        instances: How many copies run at once, on each GPU.
        queue_microseconds: How long a request may wait for others to share its batch.
        shapes, batch: An ONNX file's ranges, as for `export`. With them, requests are batched.
        gpu: Serve an ONNX file on ONNX Runtime's CUDA provider.
    """
    path = existing_file(model, "model")
    name = path.stem if name is None else name
    if not re.fullmatch(r"\w[\w .-]*", name):
        raise InputError(f"{name!r} cannot name a folder. Give --name some letters and digits.")
    if instances < 1 or queue_microseconds < 0:
        raise InputError("Give at least 1 instance, and a waiting time from 0 up.")
    plan = PlanFile.read(path) if is_plan(path) else None
    if plan and (shapes or batch is not None):
        raise InputError("An engine has its own ranges. Leave out --shape and --batch.")
    served, notes = _engine(plan) if plan else _graph(path, shapes, batch, gpu)
    config = config_text(name, served, instances, queue_microseconds)
    with new_version(Path(triton, name), config) as version:
        if served.backend == "python":
            shutil.copyfile(
                Path(serving.__file__).with_name("model.py"), version.folder / "model.py"
            )
            notes.append(
                "The server's Python needs trtsmith" + ", and the same TensorRT" * bool(plan) + "."
            )
        if plan:
            _copy_engine(
                plan,
                version.folder / ("model.engine" if served.backend == "python" else "model.plan"),
            )
        else:
            write_model(read_model(path), version.folder / "model.onnx")
    found = served.backend, served.max_batch_size, (*notes, *version.notes)
    return PackageResult(version.folder, name, version.number, *found)


def _engine(plan: PlanFile) -> tuple[Served, list[str]]:
    manifest = plan.manifest
    if manifest:
        inputs, outputs = (stored_specs(manifest, side) for side in ("inputs", "outputs"))
        profiles = stored_profiles(manifest)
    else:
        with IsolatedEngine(plan.path) as engine:
            inputs, outputs, profiles = engine.inputs, engine.outputs, engine.profiles
    stored = manifest or {}
    native = plan.flavour == "tensorrt" and not stored.get("stripped_weights")
    largest = _largest_batch(inputs, profiles, native) if stored.get("independent_samples") else 0
    notes = [f"{_UNBATCHED}, or the range of axis 0 does not allow it."] * (not largest)
    if native and stored.get("plugins"):
        notes.append("Start the server with --backend-config=tensorrt,plugins=LIBRARY.")
    backend, shapes = "tensorrt" if native else "python", stored.get("values", {})
    return Served(backend, inputs, outputs, largest, True, len(profiles), shapes), notes


def _graph(path: Path, shapes: ShapesOption, batch: Any, gpu: bool) -> tuple[Served, list[str]]:
    model = read_model(path)
    inputs, largest = input_specs(model), 0
    runner = OnnxRunner(model, path, literal=False)  # As the server will load it.
    if shapes or batch is not None:
        profiles = resolve_profiles(inputs, shapes, batch)
        if samples_are_independent(runner, Suite(runner, profiles, Noise(inputs, model))):
            largest = _largest_batch(inputs, profiles, from_one=False)
    notes = [f"{_UNBATCHED}. With --batch, that is tested."] * (not largest)
    return Served("python", inputs, output_specs(tidy(model)), largest, gpu), notes


def _largest_batch(
    inputs: Sequence[TensorSpec], profiles: Sequence[Profile], from_one: bool
) -> int:
    """Triton batches every input or none. Only our runtime pads a batch below the minimum."""
    if len(batched_inputs(profiles)) != len(inputs) or not inputs:
        return 0
    ranges = [profile[inputs[0].name][0] for profile in profiles]
    return (
        0 if from_one and min(axis.min for axis in ranges) > 1 else max(axis.max for axis in ranges)
    )


def _copy_engine(plan: PlanFile, target: Path) -> None:
    target.write_bytes(plan.content)
    if plan.manifest:
        shutil.copyfile(manifest_path(plan.path), manifest_path(target))
    for library in recorded_plugins(plan.manifest, plan.path):
        shutil.copyfile(library, target.with_name(library.name))
    if (plan.manifest or {}).get("stripped_weights"):
        graph = weights_path(plan.path)
        shutil.copyfile(existing_file(graph, "engine's weight file"), weights_path(target))
        if (data := Path(f"{graph}.data")).exists():
            raise InputError(
                f"A stripped engine with '{data}' cannot be moved. Build it unstripped."
            )
