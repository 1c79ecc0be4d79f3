"""`bench`."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtsmith.engine.planfile import is_plan
from trtsmith.files import PathLike, model_paths
from trtsmith.graph.edit import served_node
from trtsmith.graph.io import read_model
from trtsmith.jobs.ranges import shared_profiles
from trtsmith.measure.compare import compare
from trtsmith.measure.timing import Latency, time_calls
from trtsmith.runtime.loading import load
from trtsmith.runtime.runner import Runner
from trtsmith.samples import real
from trtsmith.samples.noise import Noise
from trtsmith.shapes import (
    Profile,
    Shapes,
    ShapesOption,
    at_batch,
    batch_size,
    batched_inputs,
    corner,
    parse_batches,
)
from trtsmith.tensors import Arrays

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

    model: Path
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
    *models: PathLike | Sequence[PathLike],
    shapes: ShapesOption = None,
    batch: Any = None,
    batches: str | Sequence[int] | None = None,
    data: Any = None,
    seconds: float = 1.0,
    layers: bool = False,
    device: int | str | None = None,
) -> BenchResult:
    """Time engines and ONNX files side by side, on the same inputs.

    Args:
        batches: The batch sizes to time. By default, the range's minimum, optimum and maximum.
        seconds: How long to time each row for, after warming up.
        layers: Also time each layer of each engine.
        device: As for `load`. With "cpu", engines still run on the first GPU.
    """
    paths = model_paths(models, "model")
    with contextlib.ExitStack() as stack:
        runners = [
            stack.enter_context(load(p, device=None if device == "cpu" and is_plan(p) else device))
            for p in paths
        ]
        profiles, data = shared_profiles(runners, shapes, batch, data)
        graph = next((read_model(path) for path in paths if not is_plan(path)), None)
        samples = real.samples_or_noise(data, runners[0].inputs, graph, profiles, real.MAX_SAMPLES)
        rows = []
        for size in parse_batches(batches) or _corner_batches(profiles):
            sizes = at_batch(profiles, size)
            if isinstance(samples, Noise):
                inputs = samples.draw(sizes)
            else:
                inputs = real.stack(samples, 0, sizes, batched_inputs(profiles))
            reference = runners[0](inputs)
            timed = [
                _time(path, runner, inputs, reference, size, seconds, layers)
                for path, runner in zip(paths, runners, strict=True)
            ]
            baseline = timed[0].host.median_ms
            rows += [dataclasses.replace(r, speedup=baseline / r.host.median_ms) for r in timed]
    return BenchResult("seeded random inputs" if data is None else "real samples", tuple(rows))


def _corner_batches(profiles: Sequence[Profile]) -> list[int]:
    corners = (corner(profile, which) for profile in profiles for which in ("min", "opt", "max"))
    return sorted({batch_size(profiles, shapes) for shapes in corners})


def _time(
    path: Path,
    runner: Runner,
    inputs: Arrays,
    reference: Arrays,
    batch: int,
    seconds: float,
    layers: bool,
) -> Row:
    log.info("Timing %s at batch %d", path.name, batch)
    host = time_calls(lambda: runner(inputs), seconds)
    outputs = runner(inputs)
    on_device = runner._device_seconds(inputs, host.runs)
    by_layer = runner._layer_seconds(inputs, _LAYER_RUNS) if layers else []
    return Row(
        model=path,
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
        layers=tuple(
            LayerTime(tuple(dict.fromkeys(map(served_node, nodes))), layer, time * 1e3)
            for nodes, layer, time in by_layer
        ),
    )
