"""Opens the user's data, and chooses the samples that judge the result."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trtsmith.core.arrays import Arrays
from trtsmith.core.files import existing_file
from trtsmith.core.shapes import Profile
from trtsmith.errors import InputError
from trtsmith.formats.manifest import Manifest
from trtsmith.formats.options.commands import ExportSpec
from trtsmith.formats.options.groups import Judging, Preprocessing
from trtsmith.formats.records import Steps
from trtsmith.frontends.sources.source import Source
from trtsmith.passes.precision.calibration import Calibration, load_calibration
from trtsmith.tasks.data.dataset import Dataset, Split, open_dataset


@dataclass(frozen=True)
class UserData:
    inputs: Dataset | None
    outputs: Dataset | None  # Those that the user saved for the inputs.

    @property
    def files(self) -> list[Path]:
        return [file for each in (self.inputs, self.outputs) if each for file in each.files]

    def prepared_as(self, how: Preprocessing, steps: Steps | None = None) -> "UserData":
        return replace(self, inputs=self.inputs and self.inputs.prepared_as(how, steps))


@dataclass(frozen=True)
class Samples:
    data: UserData
    judging: Sequence[Arrays]  # With none, saved outputs judge the result, or else noise.
    split: Split | None = None  # If the data is to calibrate.
    calibration: Calibration | None = None  # If it comes from a file.
    # Draws those that judge where the rows of a call may affect each other.
    whole_calls: Callable[[], Sequence[Arrays]] = tuple


def open_data(spec: Judging, how: Preprocessing, built: Manifest | None = None) -> UserData:
    outputs = None if spec.reference is None else Dataset(spec.reference)
    return UserData(open_dataset(spec, how, built), outputs)


def judging_samples(
    data: UserData, source: Source, profiles: Sequence[Profile], spec: Judging
) -> Samples:
    if data.inputs is None or data.outputs:
        return Samples(data, ())
    how = source.inputs, profiles, spec.sample_limit
    calls = functools.partial(data.inputs.drawn_calls, *how)
    return Samples(data, data.inputs.drawn_samples(*how), whole_calls=calls)


def choose_samples(
    data: UserData, source: Source, profiles: Sequence[Profile], spec: ExportSpec
) -> Samples:
    """Choose the samples of a conversion. Where the data calibrates, some are held out."""
    if not spec.calibrates:
        return judging_samples(data, source, profiles, spec)
    how = source.inputs, profiles, spec.sample_limit
    split = data.inputs.split(*how) if data.inputs else None
    calls = functools.partial(data.inputs.drawn_calls, *how) if data.inputs else tuple
    if not spec.calibration:
        return Samples(data, split.judging if split else (), split, whole_calls=calls)
    saved = load_calibration(existing_file(spec.calibration, "calibration file"))
    names = {each.name for each in source.inputs}
    if saved.model_sha256 != source.identity or any(set(each) != names for each in saved.samples):
        raise stale_calibration(spec)
    if split and split.sha256 != saved.data_sha256:
        raise InputError(
            f"The calibration '{spec.calibration}' is stale: it was made from other data. Leave "
            "out --data to use it as it is, or make it again with --save-calibration."
        )
    return Samples(data, () if saved.on_noise else saved.samples, None, saved, calls)


def stale_calibration(spec: ExportSpec) -> InputError:
    return InputError(
        f"The calibration '{spec.calibration}' is stale: it was made for another model. "
        "Make it again with --data and --save-calibration."
    )
