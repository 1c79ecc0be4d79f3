"""Activation ranges from one pass over the data, and the file that keeps them.

Some samples are held out to judge the result. They are saved with the ranges, so that a build from
the file alone is still verified on real data.
"""

import itertools
import json
import logging
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from trtsmith.core.arrays import Arrays
from trtsmith.core.files import writing
from trtsmith.core.progress import DETAIL
from trtsmith.core.shapes import Profile, batched_inputs
from trtsmith.formats import versioned
from trtsmith.formats.options.groups import Preprocessing
from trtsmith.formats.options.precisions import CALIBRATORS
from trtsmith.passes.precision.histogram import Histogram
from trtsmith.passes.precision.quantise import activations
from trtsmith.runtime.onnxruntime.probe import cut_at
from trtsmith.runtime.onnxruntime.runner import OnnxRunner
from trtsmith.tasks.data import samples as real
from trtsmith.tasks.data.numpy_files import write_npz

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MOST_STORED = 16 << 30  # Twice the inputs of the largest call.
_BATCH = 8


@dataclass(frozen=True)
class Calibration:
    model_sha256: str
    data_sha256: str
    count: int  # The samples that calibrated.
    held_out: bool  # Whether `samples` are others than those.
    on_noise: bool
    ranges: dict[str, dict[str, float]] = field(repr=False)  # By method, then by tensor.
    samples: list[Arrays] = field(repr=False)  # Those that judge the result.
    preprocessing: dict[str, Any] = field(default_factory=dict)  # That of the files.


def measure_ranges(
    model: ir.Model, samples: Iterable[Arrays], profiles: Sequence[Profile]
) -> dict[str, dict[str, float]]:
    """Return the range of each activation that is to be quantised, by each method."""
    log.info("Calibrating")
    histograms = {name: Histogram() for name in activations(model)}
    if histograms:
        runner = OnnxRunner(cut_at(model, histograms), literal=True)
        for count, inputs in enumerate(_batches(samples, profiles), 1):
            log.log(DETAIL, "%d batches read", count)
            for name, array in runner(inputs).items():
                histograms[name].add(array)
    found = {name: histogram.ranges() for name, histogram in histograms.items()}
    return {method: {name: found[name][method] for name in found} for method in CALIBRATORS}


def _batches(samples: Iterable[Arrays], profiles: Sequence[Profile]) -> Iterator[Arrays]:
    """Stack neighbours of one size."""
    batched = batched_inputs(profiles)

    def shapes_for(group: list[Arrays]) -> dict:
        return real.nearest_shapes(group[0], profiles, min(len(group), _BATCH))

    for _, alike in itertools.groupby(samples, lambda s: [array.shape for array in s.values()]):
        for first in alike:
            rows = shapes_for([first] * _BATCH)[batched[0]][0] if batched else 1
            group = [first, *itertools.islice(alike, rows - 1)]  # noqa: B031
            yield real.stack(group, 0, shapes_for(group), batched)


def save_calibration(calibration: Calibration, path: Path) -> None:
    """Write an .npz with the samples as `NUMBER/INPUT`, and all else in `calibration.json`."""
    arrays = {
        f"{index}/{name}": array
        for index, sample in enumerate(calibration.samples)
        for name, array in sample.items()
    }
    facts = {key: value for key, value in vars(calibration).items() if key != "samples"}
    with writing(path):
        write_npz(path, arrays)
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(
                "calibration.json", json.dumps({"format_version": FORMAT_VERSION} | facts)
            )


def load_calibration(path: Path) -> Calibration:
    advice = "Make one with --data and --save-calibration."
    with (
        versioned.reading(f"The calibration file '{path}'", advice),
        zipfile.ZipFile(path) as archive,
    ):
        versioned.require_at_most(archive, _MOST_STORED)
        facts = versioned.parse(archive.read("calibration.json"), FORMAT_VERSION)
        del facts["format_version"]
        return _assemble(facts, archive)


def _assemble(facts: dict, archive: zipfile.ZipFile) -> Calibration:
    samples: dict[str, Arrays] = {}
    for member in archive.namelist():
        if member.endswith(".npy"):
            index, _, name = member.removesuffix(".npy").partition("/")
            with archive.open(member) as stream:
                samples.setdefault(index, {})[name] = np.lib.format.read_array(stream)
    ranges = {
        m: {name: float(size) for name, size in facts["ranges"][m].items()} for m in CALIBRATORS
    }
    if not samples or not all(0 <= size < np.inf for r in ranges.values() for size in r.values()):
        raise ValueError("no samples, or a range that is not a size")
    Preprocessing(**facts.get("preprocessing", {}))
    facts.update(ranges=ranges, samples=list(samples.values()))
    return Calibration(**facts)
