"""Calibrates the graph that is to be quantised."""

import functools
import logging
from collections.abc import Iterator
from dataclasses import replace

from trtsmith.core.arrays import Arrays
from trtsmith.core.shapes import corner
from trtsmith.core.tensors import held
from trtsmith.formats.options.commands import ExportSpec
from trtsmith.passes.precision.calibration import Calibration, measure_ranges
from trtsmith.passes.precision.quantise import activations
from trtsmith.passes.precision.typing import at_opset_for
from trtsmith.prepare.cache import remembered_json
from trtsmith.prepare.cache_keys import behaviour_of
from trtsmith.prepare.repair import PreparedModel
from trtsmith.prepare.samples import Samples, stale_calibration
from trtsmith.runtime.onnxruntime.runner import OnnxRunner
from trtsmith.tasks.data.dataset import Dataset
from trtsmith.tasks.data.noise import Noise
from trtsmith.tasks.data.samples import with_real_state

log = logging.getLogger(__name__)

_NOISE_BATCHES = 32


def calibrate(model: PreparedModel, samples: Samples, spec: ExportSpec) -> Calibration | None:
    """Measure the ranges, or check the saved ones. None if the precision needs none."""
    if not spec.calibrates:
        return None
    graph = at_opset_for("int8", model.graph)
    if saved := samples.calibration:
        needed = set(activations(graph))
        if all(needed <= set(ranges) for ranges in saved.ranges.values()):
            return saved
        if not all(set(ranges) < needed for ranges in saved.ranges.values()):
            raise stale_calibration(spec)
        log.warning("The calibration lacks some layers, so those are measured on its own samples.")
        fresh = measure_ranges(graph, saved.samples, model.reference.profiles)
        return replace(saved, ranges={way: fresh[way] | saved.ranges[way] for way in fresh})
    source, profiles = model.export.source, model.reference.profiles
    noise, shapes = Noise(source.inputs, model.graph), corner(profiles[0], "opt")
    data = samples.data.inputs or Dataset(noise.draw(shapes) for _ in range(_NOISE_BATCHES))
    split = samples.split or data.split(source.inputs, profiles, spec.sample_limit)
    if samples.data.outputs:  # Those judge the result, so nothing is gained by holding any out.
        split = replace(split, held_out=frozenset())
    numbered = enumerate(data.samples(source.inputs, profiles))
    calibrating: Iterator[Arrays]
    calibrating = (sample for index, sample in numbered if index not in split.held_out)
    if held(source.inputs):  # At its start, the state shows no range.
        run = OnnxRunner(model.graph, literal=True)
        calibrating = with_real_state(calibrating, source.inputs, profiles, run)
    measure = functools.partial(measure_ranges, graph, calibrating, profiles)
    if spec.cache:
        held_out = sorted(split.held_out)
        key = (
            "calibration",
            behaviour_of(graph, model.reference, source.identity),
            split.sha256,
            held_out,
        )
        ranges = remembered_json(key, measure, dict[str, dict[str, float]])
    return Calibration(
        model_sha256=source.identity,
        data_sha256=split.sha256,
        count=split.total - len(split.held_out),
        held_out=bool(split.held_out),
        on_noise=samples.data.inputs is None,
        ranges=ranges if spec.cache else measure(),
        samples=split.judging,
        preprocessing=spec.for_files.given(),
    )
