import contextlib
import logging
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trtsmith.api.bundle_timing import refuse_idle_options, timed_stages
from trtsmith.api.load import load
from trtsmith.core.arrays import Arrays
from trtsmith.core.files import listed_models
from trtsmith.core.progress import logging_at
from trtsmith.core.shapes import Profile, Shapes, at_batch, batch_size, batched_inputs, corner
from trtsmith.core.staging import Staging
from trtsmith.core.timing import Latency
from trtsmith.core.values import value_ranges, values_at
from trtsmith.errors import InputError
from trtsmith.formats.bundle import is_bundle
from trtsmith.formats.carried import VERIFIED
from trtsmith.formats.generation import FILE
from trtsmith.formats.manifest import Manifest
from trtsmith.formats.options.commands import BenchSpec
from trtsmith.formats.options.criteria import SampleLimit
from trtsmith.formats.options.options import takes
from trtsmith.formats.planfile import is_plan
from trtsmith.frontends.hub.opening import is_pretrained, resolve
from trtsmith.frontends.sources.framework import FrameworkSource, live_name
from trtsmith.frontends.sources.opening import gather_clues, recognise
from trtsmith.graph.io import read_model
from trtsmith.optimize.speed.roofline import Limits
from trtsmith.prepare.replay import spec_as_built
from trtsmith.report.page import Page, write_page
from trtsmith.runtime import stalls
from trtsmith.runtime.cuda import find_gpu
from trtsmith.runtime.generator import TextGenerator
from trtsmith.runtime.runner import Runner
from trtsmith.tasks.data import samples as real
from trtsmith.tasks.data.dataset import Dataset, open_dataset
from trtsmith.tasks.data.noise import Noise
from trtsmith.verification.compare import compare
from trtsmith.verification.generated import compare_logits
from trtsmith.verification.reference import Reference
from trtsmith.verification.shared_ranges import shared_profiles

log = logging.getLogger(__name__)

_LAYER_RUNS, _SAMPLES = 20, 64
_PAGE_SECONDS = 0.3


@dataclass(frozen=True)
class LayerTime:
    nodes: tuple[str, ...]  # The graph's nodes that TensorRT fused into this layer.
    layer: str
    ms: float
    roofline_ms: float | None = None  # The least that its arithmetic and its bytes allow.


@dataclass(frozen=True)
class Row:
    """One model at one batch size. `speedup` and `error` are against the first model."""

    model: str
    precision: str
    ran_on: str
    batch: int
    shapes: Shapes
    host: Latency  # From NumPy arrays to NumPy arrays.
    device: Latency | None  # The GPU's own time, without copies.
    samples_per_second: float
    speedup: float
    error: float
    layers: tuple[LayerTime, ...]
    narrow_share: float | None = None  # Of the arithmetic, in that precision.


@dataclass(frozen=True)
class BenchResult:
    data: str
    rows: tuple[Row, ...]


@takes(BenchSpec)
def bench(*models: Any, **options: Any) -> BenchResult:
    """Time engines, ONNX files, bundles and frameworks' models side by side, on the same inputs.

    `batches` are the sizes to time: by default, the range's minimum, optimum and maximum.
    A bundle that generates gets a row for reading a batch, and one for each token of it.
    """
    spec, listed = BenchSpec.of(options), listed_models(models, "model")
    if any(is_bundle(each) and Path(each, FILE).exists() for each in listed):
        return _bench_generators(listed, spec)
    found, spec = _recognised(listed, spec)
    names = [os.fspath(m) if isinstance(m, str | os.PathLike) else live_name(m) for m in listed]
    with contextlib.ExitStack() as stack:
        runners, manifest, data = _open(found, spec, stack)
        read = [*(file for each in runners for file in each._files), *spec.files("read")]
        read += data.files if data else ()
        page = stack.enter_context(Staging(read)).if_asked(spec.report)
        spec, specs = spec_as_built(spec, manifest), runners[0].inputs
        profiles = shared_profiles(specs, runners, spec, data)
        values = value_ranges(spec.values, specs)
        graph = next((read_model(m) for m in found if _is_graph(m)), None)
        samples = (
            data.drawn_samples(specs, profiles, SampleLimit(_SAMPLES))
            if data
            else Noise(specs, graph)
        )
        rows: list[Row] = []
        for size in spec.batches or _corner_batches(profiles):
            sizes = at_batch(profiles, size)
            if isinstance(samples, Noise):
                inputs = samples.draw(sizes)
            else:
                inputs = real.stack(samples, 0, sizes, batched_inputs(profiles))
            inputs |= values_at(values, "opt", inputs)
            rows += _time(names, runners, inputs, size, spec)
        result = BenchResult("real samples" if data else "seeded random inputs", tuple(rows))
        if page:
            write_page(page, Page("bench", timed=result))
    return result


def _bench_generators(models: Sequence[Any], spec: BenchSpec) -> BenchResult:
    refuse_idle_options(spec)
    rows, first = list[Row](), None
    with contextlib.ExitStack() as stack:
        bundles = [stack.enter_context(_generator(each, spec)) for each in models]
        read = [*(file for each in bundles for file in each._files), *spec.files("read")]
        page = stack.enter_context(Staging(read)).if_asked(spec.report)
        for model, bundle in zip(models, bundles, strict=True):
            log.info("Timing %s", Path(model).name)
            stages, logits = timed_stages(bundle._loop, spec)
            first, batch = logits if first is None else first, bundle._generation.batch
            alike = logits.shape == first.shape
            error = compare_logits(logits, first, 1, 0).error if alike else math.inf
            for index, (name, part, inputs, calls, host) in enumerate(stages):
                row = _row(f"{model}, {name}", part, inputs, batch, host, spec, calls)
                baseline = (rows[index] if index < len(rows) else row).samples_per_second
                rows.append(replace(row, speedup=row.samples_per_second / baseline, error=error))
        data = "a made-up sample" if spec.data is None else "a real sample"
        result = BenchResult(data, tuple(rows))
        if page:
            write_page(page, Page("bench", timed=result))
    return result


def _generator(model: Any, spec: BenchSpec) -> TextGenerator:
    if is_bundle(model):
        if isinstance(
            found := load(model, device=spec.device, plugins=spec.plugins), TextGenerator
        ):
            return found
        found.close()
    raise InputError("A bundle that generates is timed by its tokens. Time the other models apart.")


def _is_graph(model: Any) -> bool:
    return isinstance(model, Path) and not (is_bundle(model) or is_plan(model))


def time_files(
    paths: Sequence[Path],
    names: Sequence[Any],
    reference: Reference,
    plugins: Sequence[Path],
    device: int | None = None,
) -> BenchResult:
    """Time them for a page: at each batch size that was verified, and under these names."""
    chosen = (case for case in reference.cases if case.label in ("min", "opt", "max", "listed"))
    batches = {batch_size(reference.profiles, case.shapes) for case in chosen} - {0}
    timed = bench(
        paths, shapes=reference.profiles, batches=sorted(batches), seconds=_PAGE_SECONDS,
        layers=True, plugins=plugins, device=device, data=reference.cases[0].inputs,
    )  # fmt: skip
    known = {str(path): str(name) for path, name in zip(paths, names, strict=True)}
    rows = tuple(replace(row, model=known[row.model]) for row in timed.rows)
    return BenchResult("the inputs that verified", rows)


def _recognised(models: Sequence[Any], spec: BenchSpec) -> tuple[list[Any], BenchSpec]:
    """Find what each is. The first pretrained model gives the defaults, unless a result does."""
    bundles = {index: Path(each) for index, each in enumerate(models) if is_bundle(each)}
    models = [each for each in models if not is_bundle(each)]
    found, specs = list(models), list[BenchSpec]()
    files = (Path(m) for m in models if isinstance(m, str | os.PathLike) and os.path.isfile(m))
    as_built = any(map(is_pretrained, models)) and any(map(_has_ranges, files))
    for index, model in enumerate(models):
        if is_pretrained(model):
            found[index], own = resolve(model, spec, as_built=as_built)
            specs.append(own)
    found = recognise(found, spec)
    for index, folder in bundles.items():
        found.insert(index, folder)
    return found, next(iter(specs), spec)


def _has_ranges(file: Path) -> bool:
    return is_plan(file) or (file.suffix == ".onnx" and VERIFIED in read_model(file).metadata_props)


def _open(
    models: Sequence[Any], spec: BenchSpec, stack: contextlib.ExitStack
) -> tuple[list[Runner], Manifest | None, Dataset | None]:
    """Open the files first: they tell how data is prepared, and what the other models take."""
    device, runners = spec.device, {}
    stack.enter_context(logging_at(logging.ERROR, stalls.log.name))  # Every row is warmed up.
    for index, model in enumerate(models):
        if isinstance(model, Path):
            where = None if device == "cpu" and not is_bundle(model) and is_plan(model) else device
            runners[index] = stack.enter_context(
                load(model, device=where, plugins=spec.plugins, sizes=())
            )
    peer = next(iter(runners.values()), None)
    manifest = next(filter(None, (each._manifest for each in runners.values())), None)
    processors = (each._processor for each in runners.values() if spec.data is not None)
    data = open_dataset(spec, spec, manifest, next(filter(None, processors), None))
    for index, model in enumerate(models):
        if index not in runners:
            source = FrameworkSource(model, spec, gather_clues(spec, data, peer))
            stack.enter_context(contextlib.closing(source)).speed_up(device)
            runners[index] = source.runner()
    return [runners[index] for index in range(len(models))], manifest, data


def _corner_batches(profiles: Sequence[Profile]) -> list[int]:
    corners = (corner(profile, which) for profile in profiles for which in ("min", "opt", "max"))
    return sorted({batch_size(profiles, shapes) for shapes in corners})


def _time(
    names: Sequence[str], runners: Sequence[Runner], inputs: Arrays, batch: int, spec: BenchSpec
) -> Iterator[Row]:
    reference, baseline = runners[0](inputs), 0.0
    for model, runner in zip(names, runners, strict=True):
        log.info("Timing %s at batch %d", Path(model).name, batch)
        outputs, host = runner(inputs), runner._latency(inputs, spec.seconds)
        baseline = baseline or host.median_ms
        yield replace(
            _row(model, runner, inputs, batch, host, spec),
            speedup=baseline / host.median_ms,
            error=max(compare(n, outputs.get(n), array, 0).error for n, array in reference.items()),
        )


def _row(
    model: str,
    runner: Runner,
    inputs: Arrays,
    batch: int,
    host: Latency,
    spec: BenchSpec,
    calls: int = 1,
) -> Row:
    """Add the GPU's own times, for so many `calls`. It is compared with no other model yet."""
    on_device = [calls * each for each in runner._device_seconds(inputs, host.runs)]
    layers = runner._layer_seconds(inputs, _LAYER_RUNS) if spec.layers or spec.report else []
    return Row(
        model=model,
        precision=runner.precision,
        ran_on=runner.device,
        batch=batch,
        shapes={name: array.shape for name, array in inputs.items()},
        host=host,
        device=Latency.of(on_device) if on_device else None,
        samples_per_second=batch / host.median_ms * 1e3,
        speedup=1.0,
        error=0.0,
        layers=tuple(_layer_times(runner, inputs, layers, spec)),
        narrow_share=runner.narrow_share,
    )


def _layer_times(
    runner: Runner, inputs: Arrays, layers: Sequence[tuple[list[str], str, float]], spec: BenchSpec
) -> Iterator[LayerTime]:
    manifest, device = runner._manifest, spec.device
    gpu = find_gpu(device if isinstance(device, int) else None) if layers else None
    limits = Limits.of(gpu.index, gpu.target) if gpu else None
    for nodes, name, seconds in layers:
        least = None
        if manifest and limits:
            usual = sum(map(math.prod, corner(manifest.profiles[0], "opt").values()))
            scale = sum(array.size for array in inputs.values()) / max(usual, 1)
            least = limits.seconds(nodes, manifest.work, manifest.precision, scale)
        yield LayerTime(tuple(nodes), name, seconds * 1e3, least and least * 1e3)
