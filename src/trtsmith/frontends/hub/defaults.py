"""Gives the options that the user left open the values that a pretrained model's facts imply."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from trtsmith.core import commands
from trtsmith.core.shapes import Profile, Range
from trtsmith.core.tensors import TensorSpec, is_mask
from trtsmith.formats.options.commands import ExportSpec
from trtsmith.formats.options.groups import ModelOptions, ModelSpec, Preprocessing
from trtsmith.formats.processor import CLASSES, EMBEDDING, MASK, Processor
from trtsmith.frontends.frameworks.libraries.pretrained import Facts, Input

log = logging.getLogger(__name__)

Axes = tuple[Range, ...]

_MOST_SHORT_TEXTS, _AT_WIDTH = 256, 384  # A wider model fills a GPU with fewer.


def with_defaults(
    facts: Facts,
    spec: ModelSpec,
    stated: Sequence[TensorSpec],
    as_built: bool,
    is_graph: bool = False,
) -> tuple[dict[str, Input], ModelSpec]:
    """Return the inputs to call the model with, and the spec.

    The `stated` inputs are the model's own if it `is_graph`, and else those of its peer, if any.
    """
    assert spec.pretrained is not None
    takes_images = bool(facts.preparation or facts.processor.picture_fault)
    inputs = within(stated, facts.inputs)
    has_own_inputs = spec.example_inputs is None and bool(inputs or not stated)
    if not is_graph:
        inputs = _as_peer(stated, inputs) if inputs else _inputs(facts, spec)
    processor, chosen, notes = facts.processor, dict[str, Any](), list(facts.notes)
    if MASK in facts.inputs and (MASK not in inputs or MASK in (spec.values or ())):
        processor = replace(processor, pads=False)
    if spec.cut_at:  # The outputs are then others.
        processor = replace(processor, task=None)
    if not as_built:
        ranged = inputs if has_own_inputs else {}
        shapes = [_profile(ranged, given, spec, bool(stated)) for given in spec.shapes or [{}]]
        chosen = _preparation(facts, spec)
        added = {n: a for n, a in shapes[0].items() if n not in (spec.shapes or [{}])[0]}
        short = _for_short_texts(shapes[0], processor, facts.width, spec) if ranged else []
        shapes, told_of = [*shapes, *short], (added, *short) if added else None
        words = commands.join(ModelOptions(shapes=told_of, **chosen).words())
        told = f"Its settings gave {words}. An option of yours overrides each." if words else ""
        notes.insert(0, f"{spec.pretrained.name} is {facts.title}. {told}".strip())
        log.info("%s", notes[0])
        chosen["shapes"] = shapes if any(shapes) else None
    if isinstance(spec, ExportSpec) and spec.decode and not spec.labels and processor.labels:
        chosen["labels"] = processor.labels
    processor = replace(processor, takes_images=takes_images)
    record = replace(spec.pretrained, processor=processor, notes=(*notes, *spec.pretrained.notes))
    return inputs, replace(spec, pretrained=record, **chosen)


def _inputs(facts: Facts, spec: ModelOptions) -> dict[str, Input]:
    """Take the model's usual inputs, with those that the user adds, drops or gives a type."""
    inputs = {name: each for name, each in facts.inputs.items() if name not in spec.leave_out}
    for name, axes in (spec.shapes[0] if inputs and spec.shapes else {}).items():
        whole = is_mask(name) or name.endswith("_ids")
        if "." not in name:  # Those of a key-value cache are added later.
            inputs.setdefault(name, Input("int64" if whole else "float32", axes))
    return inputs


def _as_peer(peers: Sequence[TensorSpec], known: Mapping[str, Input]) -> dict[str, Input]:
    """Take the inputs that a result of the model was given, but for those of a key-value cache."""
    added = {
        peer.name: Input(
            peer.dtype, tuple(Range.fixed(n if isinstance(n, int) else 1) for n in peer.shape)
        )
        for peer in peers
        if peer.name not in known and "." not in peer.name
    }
    return {**known, **added}


def within(graph: Sequence[TensorSpec], usual: Mapping[str, Input]) -> dict[str, Input]:
    """Take the usual inputs that a graph has, with the sizes that it fixes."""
    inputs = {}
    for spec in graph:
        if (own := usual.get(spec.name)) and len(spec.shape) == len(own.axes):
            pairs = zip(spec.shape, own.axes, strict=True)
            axes = tuple(Range.fixed(n) if isinstance(n, int) else axis for n, axis in pairs)
            takes_frames = spec.dtype == "uint8"  # Its axes are then not the model's.
            inputs[spec.name] = own if takes_frames else replace(own, axes=axes)
    return inputs


def _profile(
    inputs: Mapping[str, Input], given: Profile, spec: ModelOptions, every: bool
) -> Profile:
    """Complete one set of ranges. An input that is like a stated one gets that one's ranges.

    Unless `every` input is to be stated, it is then left out, so that it is tied to the other.
    """
    pixels = spec.uint8_images if isinstance(spec, ExportSpec) else ()
    leads = (axes[0] for name, axes in given.items() if axes and name in inputs)
    profile, batch = dict(given), spec.batch or next(leads, None)
    for name, own in inputs.items():
        if name in given:
            continue
        twin = next((n for n in profile if n in inputs and inputs[n].axes == own.axes), None)
        only_batched = bool(profile) and all(axis.min == axis.max for axis in own.axes[1:])
        if (twin or only_batched) and not every:
            continue
        axes: Axes = profile[twin] if twin else (batch or own.axes[0], *own.axes[1:])
        profile[name] = (axes[0], *axes[2:], axes[1]) if name in pixels else axes
    return profile


def _for_short_texts(
    usual: Profile, processor: Processor, width: int | None, spec: ModelOptions
) -> list[Profile]:
    """Add a range for large batches of short texts, where `run` sorts them by length.

    One range for both would have many long texts as its corner, and that decides the time of the
    check and the engine's scratch memory. This one ends at the usual optimum of the length, so
    that small batches stay with the usual range, and it needs only one more exact profile.
    """
    is_sorted = processor.tokenizer and processor.pads and processor.task in (CLASSES, EMBEDDING)
    takes_one = getattr(spec, "dla", None) is not None
    if spec.shapes or spec.batch or takes_one or not (is_sorted and width):
        return []
    if len(ranges := set(usual.values())) != 1:
        return []
    ((batch, length),) = ranges
    rows = min(_MOST_SHORT_TEXTS, 1 << (_MOST_SHORT_TEXTS * _AT_WIDTH // width).bit_length() >> 1)
    if batch.min == batch.max or length.min == length.max or rows <= batch.max:
        return []
    return [dict.fromkeys(usual, (Range(batch.min, rows, rows), length._replace(max=length.opt)))]


def _preparation(facts: Facts, spec: ModelOptions) -> dict[str, Any]:
    chosen = {name: value for name, value in facts.preparation.items() if name not in spec.given()}
    side = next((each.axes[-1] for each in facts.inputs.values()), None)
    stated = next((p[name] for p in spec.shapes or () for name in facts.inputs if name in p), None)
    if spec.fit not in (None, facts.preparation.get("fit")):
        chosen = {n: v for n, v in chosen.items() if n not in ("short_side", "floor_crop")}
    elif stated and side and len(stated) == 4 and chosen.get("short_side"):
        height, width = stated[1:3] if stated[3].max <= 4 else stated[2:]
        if facts.preparation["fit"] == "crop":  # The crop keeps its share of the picture.
            chosen["short_side"] = chosen["short_side"] * min(height.opt, width.opt) // side.opt
        elif height.min == height.max and width.min == width.max and not spec.fit:
            chosen |= {"fit": "resize", "short_side": None}
    for name in (
        chosen.keys() & {"mean", "std"} if spec.mean or spec.std or spec.pixel_scale else ()
    ):
        own = Preprocessing(**facts.preparation).white
        chosen[name] = [value * spec.white / own for value in chosen[name]]
    return chosen
