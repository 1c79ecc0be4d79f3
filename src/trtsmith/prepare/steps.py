"""Settles the ranges, and the steps before and after the model."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trtsmith.core.arrays import Arrays, is_float
from trtsmith.core.shapes import (
    LARGEST_SIZE,
    Profile,
    Range,
    batched_inputs,
    corner,
    resolve_profiles,
    spell,
)
from trtsmith.core.state import refuse_state
from trtsmith.core.tensors import TensorSpec
from trtsmith.errors import ExecutionError, InputError
from trtsmith.formats.carried import carried_steps
from trtsmith.formats.options.commands import ExportSpec
from trtsmith.formats.options.groups import Preprocessing
from trtsmith.formats.records import PictureInput, Steps
from trtsmith.frontends.sources.opening import untraced
from trtsmith.frontends.sources.source import Source
from trtsmith.frontends.sources.with_steps import canvas_ranges, with_steps
from trtsmith.prepare.answers import prove_answers
from trtsmith.prepare.samples import UserData
from trtsmith.prepare.verified_ranges import require_verified, with_verified_ranges
from trtsmith.tasks.choosing import with_decoding
from trtsmith.tasks.contract import decoded_task
from trtsmith.tasks.data import samples
from trtsmith.tasks.data.layout import Layout
from trtsmith.tasks.data.noise import Noise
from trtsmith.tasks.steps import metadata
from trtsmith.tasks.steps.images import normalised, standard_size
from trtsmith.tasks.steps.placement import distortion, place

_LARGEST_FRAME = 16384  # Above it, the weights of a bicubic filter would overflow.


class Surrounded(NamedTuple):
    """The source as the result will show it, with its ranges and its data."""

    source: Source
    profiles: Sequence[Profile]
    data: UserData


def surround(source: Source, data: UserData, spec: ExportSpec) -> Surrounded:
    """Settle them, and hold a pretrained model's whole way to its library's."""
    found = _surrounded(source, data, spec)
    found.source.notes = (*found.source.notes, *prove_answers(found.source, found.profiles, spec))
    return found


def _surrounded(source: Source, data: UserData, spec: ExportSpec) -> Surrounded:
    carried, asked = carried_steps(source.metadata), spec.frames or spec.decode
    if asked and carried and carried.change_the_graph:
        raise InputError(
            "The model was exported with --frames or --decode, and has those steps in it. "
            "Leave them out, or start from its source."
        )
    if asked:
        refuse_state(source.inputs, "--frames and --decode", "Leave them out.")
    spec = with_verified_ranges(spec, source)
    if not asked:
        profiles = resolve_profiles(source.inputs, spec.shapes, spec.batch)
        require_verified(profiles, source, spec)
        source = with_steps(untraced(source, profiles, spec.batch), None)
        how = spec.for_files.over(known) if (known := _known(source, spec)) else None
        if how and known and not carried:
            source.notes = (*source.notes, *_as_its_makers(how, known, spec))
        return Surrounded(source, profiles, data.prepared_as(how, source.around) if how else data)
    known = (
        carried.preprocessing
        if carried
        else metadata.trained_with(source.metadata, spec.box_layout)
    )
    known = known if carried else metadata.without_colours(known, spec)
    labels = metadata.labels_of(spec.labels, source.metadata) or (carried.labels if carried else ())
    steps = replace(_with_pictures(source, spec.over(known), spec), labels=labels)
    require_verified(steps.profiles, source, spec)
    source = untraced(source, steps.profiles, spec.batch)
    profiles, data = _outer_profiles(steps, spec), data.prepared_as(steps.for_files, steps)
    if spec.decode:
        outputs, batch = _one_call(with_steps(source, steps), profiles, data)
        steps = with_decoding(steps, outputs, batch, spec, source.metadata, spec.processor)
    source = with_steps(source, steps)
    source.notes = (*source.notes, *_notes(steps, spec, known, source.metadata))
    return Surrounded(source, profiles, data)


def recorded_steps(
    source: Source, profiles: Sequence[Profile], spec: ExportSpec, how: Preprocessing
) -> Steps | None:
    """Return what `run` must know of a result whose files are prepared in this way."""
    carried = carried_steps(source.metadata)
    labels = metadata.labels_of(spec.labels, {}) or (carried.labels if carried else ())
    if source.around:
        return replace(source.around, labels=source.around.labels or labels)
    how, labelling = how.over(_known(source, spec)), carried.labelling if carried else None
    steps = Steps(tuple(profiles), how, labels=labels, labelling=labelling)
    return steps if how.given() or labels or labelling else None


def _known(source: Source, spec: ExportSpec) -> Preprocessing | None:
    """Return how files are prepared for it, by an earlier export's word or its makers'."""
    if carried := carried_steps(source.metadata):
        return carried.for_files
    implied = metadata.implied_steps(source.metadata, source.inputs)
    return metadata.without_colours(implied.for_files, spec) if implied else None


def _as_its_makers(how: Preprocessing, known: Preprocessing, spec: ExportSpec) -> Iterator[str]:
    if known.given().keys() - spec.given().keys():
        yield f"Pictures are prepared as the model's makers do: {' '.join(how.words())}."


def _with_pictures(source: Source, how: Preprocessing, spec: ExportSpec) -> Steps:
    """Find the input that takes pictures, and the ranges of the model's own inputs."""
    pictures = [each for each in source.inputs if len(each.shape) == 4]
    if len(pictures) != 1:
        if spec.frames or spec.over(None).without_images() != spec.over(None):
            raise InputError(
                f"Preparing pictures needs a model with one input of four axes, and this one has "
                f"{len(pictures)}. Leave out --frames and the options for images."
            )
        profiles = resolve_profiles(source.inputs, spec.shapes, spec.batch)
        return Steps(profiles, how.without_images())
    (own,) = pictures
    stated = [each for each in spec.shapes or () if own.name in each]
    layout = Layout.of([own], stated, [4])
    usual = _usual_axes(own, layout, how, spec, source.metadata)
    profiles = resolve_profiles(source.inputs, spec.shapes, spec.batch, usual)
    steps = Steps(profiles, how, PictureInput(own.name, layout.channels_last), bool(spec.frames))
    if spec.frames:
        _check_frames(steps, own, spec.frames)
    return steps


def _usual_axes(
    own: TensorSpec, layout: Layout, how: Preprocessing, spec: ExportSpec, told: metadata.Metadata
) -> Profile:
    """Give ranges to dynamic axes: from the size that the model was trained at, or the frames'."""
    if size := metadata.trained_size(told):
        # Ultralytics pads only to its stride. One size of frame then makes one size of input.
        thin = how.fit == "letterbox" and spec.frames and all(a.min == a.max for a in spec.frames)
        sides = [Range(1 if thin else side, side, side) for side in size]
    elif spec.frames and how.fit in (None, "aspect"):
        free = [side if side.min else Range(1, 1, LARGEST_SIZE // 2) for side in layout.sides]
        heights, widths = spec.frames
        ends = [place((h, w), free, how).canvas for h in heights for w in widths]
        sides = [Range(min(sizes), sizes[4], max(sizes)) for sizes in zip(*ends, strict=True)]
    else:
        return {}
    channels, batch = Range.fixed(layout.channels or 3), Range.fixed(1)
    return {
        own.name: (batch, *sides, channels) if layout.channels_last else (batch, channels, *sides)
    }


def _check_frames(steps: Steps, own: TensorSpec, frames: Sequence[Range]) -> None:
    assert steps.picture is not None
    how, channels = (
        steps.preprocessing,
        steps.profiles[0][own.name][3 if steps.picture.channels_last else 1],
    )
    if len(steps.profiles) > 1:
        raise InputError("--frames takes one range of the model's shapes. Drop --profile.")
    if channels not in map(Range.fixed, (1, 3, 4)):
        raise InputError(
            f"Input {own.name!r} takes {channels} channels, and frames have 1, 3 or 4. "
            "Drop --frames."
        )
    if (how.mean or how.std) and not is_float(np.dtype(own.dtype)):
        raise InputError(f"Input {own.name!r} takes whole pixels. Drop --mean and --std.")
    if max(axis.max for axis in frames) > _LARGEST_FRAME:
        raise InputError(f"A frame's sides may have {_LARGEST_FRAME} pixels. Lower --frames.")
    normalised(np.zeros(channels.opt), how.mean or (0,), how.std or (1,))
    for end in ("min", "max"):
        canvas = place([getattr(axis, end) for axis in frames], steps.sides, how).canvas
        if not all(a.min <= n <= a.max for a, n in zip(steps.sides, canvas, strict=True)):
            raise InputError(
                f"With no --fit, frames keep their size, and {spell(frames)} is outside the "
                f"model's {spell(steps.sides)}. Add --fit, or widen --shape."
            )


def _outer_profiles(steps: Steps, spec: ExportSpec) -> tuple[Profile, ...]:
    """Return the result's ranges. Frames of several sizes also get the one that `run` makes."""
    if not (spec.frames and steps.picture):
        return steps.profiles
    (own,), name = steps.profiles, steps.picture.name
    batch, channels = own[name][0], own[name][3 if steps.picture.channels_last else 1]
    listed: list[Sequence[Range]] = [spec.frames]
    if steps.preprocessing.fit == "crop":
        standard: Sequence[Range] = list(map(Range.fixed, standard_size(steps)))
    else:
        standard = canvas_ranges(steps, (None, None))
    covered = all(
        f.min <= s.min and s.max <= f.max for f, s in zip(spec.frames, standard, strict=True)
    )
    one_size = all(side.min == side.max for side in standard)
    if one_size and not covered and any(axis.min != axis.max for axis in spec.frames):
        listed.append(standard)
    return tuple(own | {name: (batch, *sides, channels)} for sides in listed)


def _one_call(source: Source, profiles: Sequence[Profile], data: UserData) -> tuple[Arrays, int]:
    """Run a small batch, of real samples if there are any. Return its outputs and its size."""
    shapes, batched = corner(profiles[0], "opt"), batched_inputs(profiles)
    for name in batched:
        least, _, most = profiles[0][name][0]
        shapes[name] = (max(least, min(most, 2)), *shapes[name][1:])
    if data.inputs:
        with contextlib.closing(data.inputs.samples(source.inputs, profiles)) as real:  # type: ignore[type-var]
            inputs = samples.stack([next(real)], 0, shapes, batched)
    else:
        inputs = Noise(source.inputs).draw(shapes, positive=True)
    try:
        with source.runner() as runner:
            return runner(inputs), next((shape[0] for shape in shapes.values() if shape), 1)
    except ExecutionError as error:
        raise InputError(f"The source fails at the range's opt shape. {error}") from error


def _notes(
    steps: Steps, spec: ExportSpec, known: Preprocessing, told: metadata.Metadata
) -> Iterator[str]:
    how, decoding = steps.preprocessing, steps.decoding or steps.labelling
    if steps.picture:
        yield from _as_its_makers(how, known, spec)
    if spec.frames:
        placement = place([axis.opt for axis in spec.frames], steps.sides, how)
        yield from filter(None, [distortion(placement, steps.sides, how)])
    if decoding:
        yield from decoded_task(decoding.kind).notes(decoding, spec, told)
    if steps.decoding and not steps.labels:
        yield "The model does not name its classes, so answers hold numbers. --labels names them."
