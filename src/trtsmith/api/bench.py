"""`bench`."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from trtsmith.api.load import load, parse_device
from trtsmith.artifact.planfile import is_plan
from trtsmith.core.arrays import Arrays
from trtsmith.core.files import PathLike, listed_models
from trtsmith.core.shapes import (
    Profile,
    Shapes,
    at_batch,
    batch_size,
    batched_inputs,
    corner,
    parse_batches,
)
from trtsmith.core.staging import Staging
from trtsmith.core.timing import Latency
from trtsmith.core.values import values_at
from trtsmith.data import samples as real
from trtsmith.data.dataset import data_files
from trtsmith.data.noise import Noise
from trtsmith.graph.io import read_model
from trtsmith.report.page import Page, write_page
from trtsmith.runtime.runner import Runner
from trtsmith.sources.framework import live_name
from trtsmith.sources.opening import check_weights_are_used, open_framework, recognise
from trtsmith.stages.inputs import InputOptions, Inputs
from trtsmith.stages.ranges import shared_profiles
from trtsmith.steps.pixel_inputs import ImageInputs
from trtsmith.verification.compare import compare

log = logging.getLogger(__name__)

_LAYER_RUNS = 20


@dataclass(frozen=True)
class LayerTime:
    nodes: tuple[str, ...]  # The graph's nodes that TensorRT fused into this layer.
    layer: str
    ms: float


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


@dataclass(frozen=True)
class BenchResult:
    data: str
    rows: tuple[Row, ...]


def bench(
    *models: Any,
    seconds: float = 1.0,
    layers: bool = False,
    device: int | str | None = None,
    report: PathLike | None = None,
    **options: Unpack[InputOptions],
) -> BenchResult:
    """Time engines, ONNX files and frameworks' models side by side, on the same inputs.

    Args:
        seconds: How long to time each row for, after warming up.
        layers: Also time each layer of each engine.
        device: As for `load`. With "cpu", engines still run on the first GPU.
        report: Where to write an HTML page, which also has the time by layer.
        options: See `export`. `batches` are the sizes to time: by default, the range's minimum,
            optimum and maximum.
    """
    given, listed = Inputs.parse(options), listed_models(models, "model")
    found = [recognise(model, given) for model in listed]
    names = [os.fspath(m) if isinstance(m, str | os.PathLike) else live_name(m) for m in listed]
    with contextlib.ExitStack() as stack:
        read = [*(m for m in found if isinstance(m, Path)), *data_files(given.data)]
        page = stack.enter_context(Staging(protect=read)).path(report) if report else None
        runners = _open(found, given, parse_device(device), stack)
        given = given.as_built(next((each.manifest for each in runners if each.manifest), None))
        profiles = shared_profiles(
            runners[0].inputs, runners, given.shapes, given.batch, given.data
        )
        graph = next((read_model(m) for m in found if isinstance(m, Path) and not is_plan(m)), None)
        specs = runners[0].inputs
        samples = real.samples_or_noise(given.data, specs, graph, profiles, real.MAX_SAMPLES)
        values = given.value_ranges(specs)
        rows = []
        for size in parse_batches(given.batches) or _corner_batches(profiles):
            sizes = at_batch(profiles, size)
            if isinstance(samples, Noise):
                inputs = samples.draw(sizes)
            else:
                inputs = real.stack(samples, 0, sizes, batched_inputs(profiles))
            inputs |= values_at(values, "opt", inputs)
            reference = runners[0](inputs)
            timed = [
                _time(name, runner, inputs, reference, size, seconds, layers or bool(page))
                for name, runner in zip(names, runners, strict=True)
            ]
            baseline = timed[0].host.median_ms
            rows += [dataclasses.replace(r, speedup=baseline / r.host.median_ms) for r in timed]
        data = "seeded random inputs" if given.data is None else "real samples"
        result = BenchResult(data, tuple(rows))
        if page:
            write_page(page, Page("bench", timed=result))
    return result


def _open(
    models: Sequence[Any], given: Inputs, device: int | str | None, stack: contextlib.ExitStack
) -> list[Runner]:
    """Files come first, as they can tell a framework's model what its inputs are."""
    check_weights_are_used(models, given)
    runners = {
        index: stack.enter_context(
            load(
                m, device=None if device == "cpu" and is_plan(m) else device, plugins=given.plugins
            )
        )
        for index, m in enumerate(models)
        if isinstance(m, Path)
    }
    peer = next(iter(runners.values()), None)
    for index, model in enumerate(models):
        if index not in runners:
            source = open_framework(model, given, given.clues(peer, ImageInputs()))
            stack.callback(source.close)
            source.use_device(device)
            runners[index] = source.runner()
    return [runners[index] for index in range(len(models))]


def _corner_batches(profiles: Sequence[Profile]) -> list[int]:
    corners = (corner(profile, which) for profile in profiles for which in ("min", "opt", "max"))
    return sorted({batch_size(profiles, shapes) for shapes in corners})


def _time(
    model: str,
    runner: Runner,
    inputs: Arrays,
    reference: Arrays,
    batch: int,
    seconds: float,
    layers: bool,
) -> Row:
    log.info("Timing %s at batch %d", Path(model).name, batch)
    outputs = runner(inputs)
    host = runner._latency(inputs, seconds)
    on_device = runner._device_seconds(inputs, host.runs)
    by_layer = runner._layer_seconds(inputs, _LAYER_RUNS) if layers else []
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
        error=max(
            compare(name, outputs.get(name), ref, 0).error for name, ref in reference.items()
        ),
        layers=tuple(LayerTime(tuple(nodes), layer, time * 1e3) for nodes, layer, time in by_layer),
    )
