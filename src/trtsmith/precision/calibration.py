"""Activation ranges from one pass over the data, and the file that keeps them.

Some samples are held out to judge the result. They are saved with the ranges, so that a build from
the file alone is still verified on real data.
"""

import hashlib
import itertools
import json
import logging
import random
import zipfile
import zlib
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
from trtsmith.data import samples as real
from trtsmith.data.numpy_files import write_npz
from trtsmith.errors import InputError
from trtsmith.onnx_runtime.probe import cut_at
from trtsmith.onnx_runtime.runner import OnnxRunner
from trtsmith.precision.histogram import METHODS, Histogram
from trtsmith.precision.quantise import activations
from trtsmith.steps.preprocessing import Preprocessing

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
LEAST_FOR_HOLDING_OUT = 16
_BATCH = 8


@dataclass(frozen=True)
class Calibration:
    model_sha256: str
    data_sha256: str
    count: int  # The samples that calibrated.
    held_out: bool  # Whether `judges` are other samples than those.
    on_noise: bool
    ranges: dict[str, dict[str, float]] = field(repr=False)  # By method, then by tensor.
    judges: list[Arrays] = field(repr=False)
    preprocessing: dict[str, Any] = field(default_factory=dict)  # That of the files.


class Fingerprint:
    """A hash of the samples that stream through it."""

    def __init__(self) -> None:
        self._digest = hashlib.sha256()

    def watch(self, samples: Iterable[Arrays]) -> Iterator[Arrays]:
        for sample in samples:
            for array in sample.values():
                self._digest.update(repr(array.shape).encode() + array.tobytes())
            yield sample

    def hex(self) -> str:
        return self._digest.hexdigest()


def calibrate(
    model: ir.Model,
    model_sha256: str,
    samples: Iterable[Arrays],
    profiles: Sequence[Profile],
    max_judges: int,
    on_noise: bool,
) -> Calibration:
    log.info("Calibrating")
    histograms = {name: Histogram() for name in activations(model)}
    fingerprint, split = Fingerprint(), _Split(max_judges)
    runner = OnnxRunner(cut_at(model, histograms), literal=True) if histograms else None
    for inputs in _batches(split.calibrating(fingerprint.watch(samples)), profiles):
        log.log(DETAIL, "%d samples read", split.seen)
        for name, array in runner(inputs).items() if runner else ():
            histograms[name].add(array)
    found = {name: histogram.ranges() for name, histogram in histograms.items()}
    ranges = {method: {name: found[name][method] for name in found} for method in METHODS}
    count = split.seen - len(split.judges) * split.held_out
    return Calibration(
        model_sha256, fingerprint.hex(), count, split.held_out, on_noise, ranges, split.judges
    )


class _Split:
    """Draws judges evenly from a stream of unknown length: at most a quarter of a long one."""

    def __init__(self, limit: int) -> None:
        self._limit, self._random = limit, random.Random(0)
        self.judges: list[Arrays] = []
        self.seen, self.held_out = 0, False

    def calibrating(self, samples: Iterable[Arrays]) -> Iterator[Arrays]:
        for sample in samples:
            self.seen += 1
            if len(self.judges) < real.room_for(sample, self._limit):
                self.judges.append(sample)
                continue
            if (place := self._random.randrange(self.seen)) < len(self.judges):
                sample, self.judges[place] = self.judges[place], sample
            yield sample
        self.held_out = self.seen >= LEAST_FOR_HOLDING_OUT
        self._random.shuffle(self.judges)
        yield from self.judges[self.seen // 4 if self.held_out else 0 :]
        if self.held_out:
            del self.judges[self.seen // 4 :]


def _batches(samples: Iterable[Arrays], profiles: Sequence[Profile]) -> Iterator[Arrays]:
    """Neighbours of one size are run together."""
    batched = batched_inputs(profiles)

    def shapes_for(group: list[Arrays]) -> dict:
        return real.nearest_shapes(group[0], profiles, min(len(group), _BATCH))

    for _, alike in itertools.groupby(samples, lambda s: [array.shape for array in s.values()]):
        for first in alike:
            rows = shapes_for([first] * _BATCH)[batched[0]][0] if batched else 1
            group = [first, *itertools.islice(alike, rows - 1)]  # noqa: B031
            yield real.stack(group, 0, shapes_for(group), batched)


def save_calibration(calibration: Calibration, path: Path) -> None:
    """An .npz with the judges as `SAMPLE/INPUT`, and all else in its member `calibration.json`."""
    arrays = {
        f"{index}/{name}": array
        for index, sample in enumerate(calibration.judges)
        for name, array in sample.items()
    }
    facts = {key: value for key, value in vars(calibration).items() if key != "judges"}
    with writing(path):
        write_npz(path, arrays)
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(
                "calibration.json", json.dumps({"format_version": FORMAT_VERSION} | facts)
            )


def load_calibration(path: Path) -> Calibration:
    try:
        with zipfile.ZipFile(path) as archive:
            facts = json.loads(archive.read("calibration.json"))
            version = facts.pop("format_version")
            if version <= FORMAT_VERSION:
                return _assemble(facts, archive)
    except (
        zipfile.BadZipFile, zlib.error, AttributeError, EOFError, KeyError, OSError, RuntimeError,
        TypeError, ValueError,
    ) as error:  # fmt: skip
        raise InputError(
            f"'{path}' is not a trtsmith calibration file, or is damaged. "
            "Make one with --data and --save-calibration."
        ) from error
    raise InputError(
        f"'{path}' has format {version}, and this trtsmith reads up to {FORMAT_VERSION}. "
        "Upgrade trtsmith."
    )


def _assemble(facts: dict, archive: zipfile.ZipFile) -> Calibration:
    judges: dict[str, Arrays] = {}
    for member in archive.namelist():
        if member.endswith(".npy"):
            index, _, name = member.removesuffix(".npy").partition("/")
            with archive.open(member) as stream:
                judges.setdefault(index, {})[name] = np.lib.format.read_array(stream)
    ranges = {m: {name: float(size) for name, size in facts["ranges"][m].items()} for m in METHODS}
    if not judges or not all(0 <= size < np.inf for r in ranges.values() for size in r.values()):
        raise ValueError("no samples, or a range that is not a size")
    Preprocessing().over(facts.get("preprocessing"))
    facts.update(ranges=ranges, judges=list(judges.values()))
    return Calibration(**facts)
