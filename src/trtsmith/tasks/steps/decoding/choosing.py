"""Chooses how to decode a model, from the options, its metadata and the outputs of one call."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from trtsmith.core.arrays import Arrays, describe_arrays
from trtsmith.core.tensors import quoted
from trtsmith.errors import InputError
from trtsmith.formats import processor as tasks
from trtsmith.formats.options.groups import StepOptions
from trtsmith.formats.records import Decoding, Steps
from trtsmith.tasks.steps.decoding import classes, mask
from trtsmith.tasks.steps.decoding.box_layouts import box_decoding
from trtsmith.tasks.steps.decoding.boxes import SUPPRESSED
from trtsmith.tasks.steps.metadata import Metadata

_BY_CHANCE = 16


def with_decoding(
    steps: Steps, outputs: Arrays, batch: int, options: StepOptions, metadata: Metadata
) -> Steps:
    """Add the decoding, and a label for each class if there are any. The call had this batch."""
    if unknown := [name for name in options.decode_outputs if name not in outputs]:
        raise InputError(f"The model has no output {quoted(unknown)}. Use {quoted(outputs)}.")
    chosen = {name: outputs[name] for name in options.decode_outputs or outputs}
    if not (
        chosen := {name: a for name, a in chosen.items() if a.shape[:1] == (batch,) and a.size}
    ):
        raise InputError(
            f"--decode needs the batch on axis 0, and for a batch of {batch} the model gives "
            f"{describe_arrays(outputs)}. Move that axis in the model."
        )
    if options.decode == "boxes":
        decoding = _boxes(chosen, options, len(steps.labels), metadata)
    else:
        decoding = {"classes": _classes, "mask": _mask, "text": _text}[str(options.decode)](
            chosen, steps
        )
    return replace(steps, decoding=decoding, labels=_by_class(steps.labels, decoding))


def as_stated(steps: Steps, processor: tasks.Processor) -> Steps:
    """Put what a pretrained model's settings state in place of what its outputs suggest."""
    if (decoding := steps.decoding) is None:
        return steps
    if (decoding.kind, processor.task) == ("classes", tasks.CLASSES):
        decoding = replace(decoding, activation=processor.activation)
    elif (decoding.kind, processor.task) == ("text", tasks.TRANSCRIPT):
        decoding = replace(decoding, activation="softmax", blank=processor.pad_id)
    return replace(steps, decoding=decoding)


def _boxes(outputs: Arrays, options: StepOptions, labels: int, metadata: Metadata) -> Decoding:
    decoding = box_decoding(outputs, options.box_layout, labels, metadata)
    for flag, value in ("--iou", options.iou), ("--max-candidates", options.max_candidates):
        if value is not None and decoding.layout not in SUPPRESSED:
            raise InputError(f"A {decoding.layout} detector needs no suppression. Drop {flag}.")
    given, names = (
        options.part(StepOptions).given(),
        ("min_score", "iou", "max_boxes", "max_candidates"),
    )
    return replace(decoding, **{name: given[name] for name in names if name in given})


def _only(
    outputs: Arrays, suits: Callable[[np.ndarray], bool], wanted: str
) -> tuple[str, np.ndarray]:
    found = [(name, array) for name, array in outputs.items() if suits(array)]
    if len(found) > 1:
        raise InputError(
            f"Several outputs may hold {wanted}: {quoted(dict(found))}. "
            "Choose one with --decode-output."
        )
    if not found:
        raise InputError(
            f"No output holds {wanted}: the model gives {describe_arrays(outputs)}. "
            "Choose another --decode, or leave it out."
        )
    return found[0]


def _are_shares(scores: np.ndarray) -> bool:
    """Tell probabilities from logits, of which a few may lie from 0 to 1 by chance."""
    summed = np.allclose(scores.reshape(-1, scores.shape[-1]).sum(1), 1, atol=1e-2)
    whole = np.allclose(scores.reshape(len(scores), -1).sum(1), 1, atol=1e-2)
    telling = summed or whole or len(np.unique(scores)) > _BY_CHANCE
    return bool(scores.min() >= 0 and scores.max() <= 1 and telling)


def _classes(outputs: Arrays, _: Steps) -> Decoding:
    def is_flat(array: np.ndarray) -> bool:
        return set(array.shape[2:]) == {1}

    name, scores = _only(
        outputs, lambda a: a.dtype.kind == "f" and (a.ndim in (2, 3) or is_flat(a)), "class scores"
    )
    layout, count = (classes.FLAT, scores.shape[1]) if is_flat(scores) else (None, scores.shape[-1])
    if _are_shares(scores) and count > 1:
        return Decoding("classes", (name,), count, layout=layout)
    if count == 1:
        raise InputError(f"Output {name!r} holds one score, and so no best class. Drop --decode.")
    return Decoding("classes", (name,), count, -1, "softmax", layout)


def _text(outputs: Arrays, _: Steps) -> Decoding:
    name, scores = _only(
        outputs, lambda a: a.dtype.kind == "f" and a.ndim == 3, "scores by step and character"
    )
    count = scores.shape[2]
    blank = count - 1 if np.mean(scores.argmax(2) == count - 1) > 0.5 else 0  # It wins most steps.
    return Decoding(
        "text", (name,), count, 2, "none" if _are_shares(scores) else "softmax", blank=blank
    )


def _mask(outputs: Arrays, steps: Steps) -> Decoding:
    if not steps.picture:
        raise InputError("--decode mask needs a model with one input of pictures. Leave it out.")
    if steps.preprocessing.fit == "crop":
        raise InputError("--fit crop hides part of the frame from the mask. Choose another fit.")
    name, scores = _only(outputs, lambda a: a.ndim in (3, 4), "scores or labels by pixel")
    axis = 0 if scores.ndim == 3 else _class_axis(scores.shape, steps)
    if scores.dtype.kind in "biu":
        if axis and scores.shape[axis] > 1:
            raise InputError(f"Output {name!r} holds several masks, not one. Drop --decode.")
        return Decoding("mask", (name,), 0, axis, layout=mask.LABELS)
    if axis and scores.shape[axis] > 1:
        return Decoding("mask", (name,), scores.shape[axis], axis, layout=mask.SCORES)
    return Decoding(
        "mask",
        (name,),
        2,
        axis,
        "none" if 0 <= scores.min() <= scores.max() <= 1 else "sigmoid",
        mask.BINARY,
    )


def _class_axis(shape: tuple[int, ...], steps: Steps) -> int:
    """Take the axis that is as long as the labels, or the one beside the sides, or the input's."""
    assert steps.picture is not None
    sides = tuple(side.opt for side in steps.sides)
    for first, last in (
        (shape[1] == len(steps.labels), shape[3] == len(steps.labels)),
        (shape[2:] == sides, shape[1:3] == sides),
        (shape[1] == 1, shape[3] == 1),
    ):
        if first != last:
            return 1 if first else 3
    return 3 if steps.picture.channels_last else 1


def _by_class(labels: tuple[str, ...], decoding: Decoding) -> tuple[str, ...]:
    """Add what lists leave out: CTC's blank, PaddleOCR's space, or a single mask's background."""
    characters = decoding.kind == "text" or (
        decoding.layout != mask.BINARY and all(len(label) == 1 for label in labels if label.strip())
    )
    fewest = decoding.classes if characters else 0  # Among those, a space is a label too.
    while len(labels) > fewest and not labels[-1].strip():
        labels = labels[:-1]
    given, lacking = len(labels), decoding.classes - len(labels)
    if not labels or not decoding.classes:
        return labels
    if decoding.kind == "text" and lacking in (1, 2):
        labels = (*labels, " ") if lacking == 2 else labels
        labels = (*labels[: decoding.blank], "", *labels[decoding.blank :])
    elif decoding.layout == mask.BINARY and lacking == 1:
        labels = ("background", *labels)
    if len(labels) != decoding.classes:
        raise InputError(
            f"There are {given} labels, and the model has {decoding.classes} classes. "
            "Give --labels a file with one on each line."
        )
    return labels
