"""Tries what a pretrained model's settings only suggest, and asks its library for answers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from trtsmith.core.shapes import admits, spell
from trtsmith.core.tensors import TensorSpec
from trtsmith.errors import InputError, TrtsmithError
from trtsmith.formats.options.commands import ExportSpec
from trtsmith.formats.options.groups import ModelOptions, ModelSpec, Preprocessing
from trtsmith.formats.processor import BOXES, Processor
from trtsmith.frontends.frameworks.libraries.padding import with_proven_padding, without_padding
from trtsmith.frontends.frameworks.libraries.pretrained import Consulted, Facts
from trtsmith.frontends.hub import pictures
from trtsmith.frontends.hub.defaults import within
from trtsmith.frontends.hub.trial_items import has_only_pairs, trial_items
from trtsmith.runtime.onnxruntime.runner import open_onnx
from trtsmith.tasks.contract import decoded_task
from trtsmith.tasks.steps.delegating import refuse_image_options

_ANSWERED_PICTURES = 3


def with_padding_tried(facts: Facts, path: Path, stated: Sequence[TensorSpec]) -> Facts:
    """Try an ONNX file as its library's models are tried."""
    if not (facts.processor.pads and (inputs := within(stated, facts.inputs))):
        return facts
    types = {each.name: each.dtype for each in stated}
    own = replace(facts, inputs={n: replace(each, dtype=types[n]) for n, each in inputs.items()})
    try:
        with open_onnx(path, "cpu") as graph:
            tried = with_proven_padding(own, lambda given: list(graph(given).values()))
    except TrtsmithError:
        return without_padding(facts, "Padding cannot be tried on this graph")
    return replace(tried, inputs=facts.inputs)


def consulted(
    facts: Facts, spec: ModelSpec, consult: Callable[..., Consulted]
) -> tuple[Facts, ModelSpec]:
    """Ask the library what it makes of some samples. A conversion is later held to its answers."""
    assert spec.pretrained is not None
    facts = replace(facts, processor=with_pairs(facts.processor, spec))
    builds = isinstance(spec, ExportSpec) and not spec.cut_at
    if not (builds or facts.preparation) or spec.fit or not (items := trial_items(facts, spec)):
        return facts, spec
    decodes = isinstance(spec, ExportSpec) and spec.decode
    is_plain = spec.without_images() == spec.part(Preprocessing)
    answered = _ANSWERED_PICTURES * is_plain if facts.preparation else len(items)
    has_answers = builds and (decodes or facts.processor.task != BOXES)
    found = consult(facts, items, answered if has_answers else 0)
    if facts.preparation:
        facts = pictures.settled(facts, found)
        if facts.processor.picture_fault:
            refuse_own_steps(facts.processor, spec, pictures.only_stretches(found))
            _require_its_sizes(facts, spec)
        sides = next(iter(facts.inputs.values())).axes[2:]
        found = replace(found, items=found.items[: len(found.answers)], inputs=(), sides=sides)
    return facts, replace(spec, pretrained=replace(spec.pretrained, consulted=found))


def with_pairs(processor: Processor, spec: ModelOptions) -> Processor:
    return (
        replace(processor, takes_pairs=True)
        if processor.tokenizer and has_only_pairs(spec)
        else processor
    )


def refuse_own_steps(processor: Processor, spec: ModelOptions, only_stretches: bool) -> None:
    """Refuse what would need us to know how the library prepares a picture."""
    refuse_image_options(spec)
    if not isinstance(spec, ExportSpec):
        return
    leads_back = spec.decode and decoded_task(spec.decode).in_pixels and not only_stretches
    asked = {"--frames": spec.frames, "--uint8-image": spec.uint8_images, "--decode": leads_back}
    if flag := next(filter(asked.get, asked), None):
        raise InputError(
            "The model's own image processor cannot be reproduced: a trial gave "
            f"{processor.picture_fault}. Drop {flag}, or build from the library's files with your "
            "own --fit."
        )


def _require_its_sizes(facts: Facts, spec: ModelOptions) -> None:
    ((name, own),) = facts.inputs.items()
    stated = [each[name][2:] for each in spec.shapes or () if name in each]
    if stated and not any(
        admits({"": axes}, {"": tuple(s.opt for s in own.axes[2:])}) for axes in stated
    ):
        raise InputError(
            f"The model's own image processor makes pictures of {spell(own.axes[2:])}, which that "
            "--shape does not take. Change it, or add your own --fit."
        )
