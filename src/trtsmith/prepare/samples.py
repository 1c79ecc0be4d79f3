"""Opens the user's data, and chooses the samples that judge the result."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trtsmith.core.arrays import Arrays
from trtsmith.core.files import existing_file
from trtsmith.core.shapes import Profile, batched_inputs
from trtsmith.errors import InputError
from trtsmith.formats.manifest import Manifest
from trtsmith.formats.options.commands import ExportSpec
from trtsmith.formats.options.groups import Judging, Preprocessing
from trtsmith.formats.records import Steps
from trtsmith.frontends.sources.source import Source
from trtsmith.passes.precision.calibration import Calibration, load_calibration
from trtsmith.tasks.data.dataset import Dataset, Split, open_dataset
from trtsmith.tasks.data.samples import are_whole_calls
from trtsmith.verification.reference import Reference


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
    # Chooses them again with each call as one sample, if the data holds calls of several rows.
    in_whole_calls: Callable[[], "Samples | None"] = lambda: None

    def as_in(self, reference: Reference) -> "Samples":
        """Return those that the reference was recorded on, so that the rest calibrate."""
        return (self.in_whole_calls() if reference.whole_calls else None) or self


def open_data(spec: Judging, how: Preprocessing, built: Manifest | None = None) -> UserData:
    outputs = None if spec.reference is None else Dataset(spec.reference)
    return UserData(open_dataset(spec, how, built), outputs)


def judging_samples(
    data: UserData, source: Source, profiles: Sequence[Profile], spec: Judging
) -> Samples:
    if data.inputs is None or data.outputs:
        return Samples(data, ())

    def drawn(inputs: Dataset) -> Samples:
        judging = inputs.drawn_samples(source.inputs, profiles, spec.sample_limit)
        return Samples(replace(data, inputs=inputs), judging)

    return _by_row_or_call(drawn, data.inputs, profiles)


def choose_samples(
    data: UserData, source: Source, profiles: Sequence[Profile], spec: ExportSpec
) -> Samples:
    """Choose the samples of a conversion. Where the data calibrates, some are held out."""
    if not spec.calibrates:
        return judging_samples(data, source, profiles, spec)
    how = source.inputs, profiles, spec.sample_limit

    def divided(inputs: Dataset) -> Samples:
        split = inputs.split(*how)
        return Samples(replace(data, inputs=inputs), split.judging, split)

    if not spec.calibration:
        return _by_row_or_call(divided, data.inputs, profiles) if data.inputs else Samples(data, ())
    saved = load_calibration(existing_file(spec.calibration, "calibration file"))
    names = {each.name for each in source.inputs}
    if saved.model_sha256 != source.identity or any(set(each) != names for each in saved.samples):
        raise stale_calibration(spec)
    inputs = data.inputs
    if inputs and are_whole_calls(saved.samples, batched_inputs(profiles)):
        inputs = inputs.in_whole_calls() or inputs
    if inputs and inputs.split(*how).sha256 != saved.data_sha256:
        raise InputError(
            f"The calibration '{spec.calibration}' is stale: it was made from other data. Leave "
            "out --data to use it as it is, or make it again with --save-calibration."
        )
    return Samples(data, () if saved.on_noise else saved.samples, None, saved)


def _by_row_or_call(
    choose: Callable[[Dataset], Samples], inputs: Dataset, profiles: Sequence[Profile]
) -> Samples:
    """Choose among the rows. They show whether calls are needed, so those are read on demand."""

    @functools.cache
    def in_whole_calls() -> Samples | None:
        chosen = choose(calls) if (calls := inputs.in_whole_calls()) else None
        are_calls = chosen and are_whole_calls(chosen.judging, batched_inputs(profiles))
        return chosen if are_calls else None

    return replace(choose(inputs), in_whole_calls=in_whole_calls)


def stale_calibration(spec: ExportSpec) -> InputError:
    return InputError(
        f"The calibration '{spec.calibration}' is stale: it was made for another model. "
        "Make it again with --data and --save-calibration."
    )
