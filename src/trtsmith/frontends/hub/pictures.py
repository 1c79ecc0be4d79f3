"""Settles who prepares a pretrained model's pictures: our own steps, only where they equal its."""

from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from trtsmith.core.shapes import Range
from trtsmith.errors import InputError
from trtsmith.formats.options.groups import Preprocessing
from trtsmith.frontends.frameworks.libraries.pretrained import Consulted, Facts, pictures
from trtsmith.tasks.steps.images import fitted, in_channel_order, normalised

# Two right resizers differ in how they round: by so many levels of 255 at most, and on average.
_MOST_LEVELS, _USUAL_LEVELS = 4, 0.4
_COARSE = 24, 24  # At this size, filters no longer differ.
_ALIKE = 0.97  # The correlation with a picture that was only stretched.


def settled(facts: Facts, found: Consulted) -> Facts:
    """Keep the options for images if they give the library's pixels. Else hand over to it."""
    ((name, own),) = facts.inputs.items()
    theirs = [each.get(name) for each in found.inputs]
    faults = (_fault(facts, *pair) for pair in zip(found.items, theirs, strict=True))
    if not (fault := next(filter(None, faults), None)):
        return replace(facts, processor=replace(facts.processor, equals_its_processor=True))
    processor = replace(facts.processor, picture_fault=fault, image_processor=facts.image_processor)
    words = f"Options for images cannot do as the model's own processor: a trial gave {fault}."
    if stored := facts.image_processor:
        words += f" So {stored['name']} of {stored['library']} prepares them, in `run` too."
    else:
        words += " The result takes only arrays, unless you build it with --fit."
    if (
        len(shapes := {each.shape[1:] for each in theirs if each is not None}) > 1
    ):  # It keeps proportions.
        sizes = [size for each in (*shapes, *own.axes[2:]) for size in each]
        sides = (Range(min(sizes), side.opt, max(sizes)) for side in own.axes[2:])
        own = pictures(own.axes[1].opt, *sides)
    notes = *facts.notes, words
    return replace(facts, inputs={name: own}, processor=processor, preparation={}, notes=notes)


def _fault(facts: Facts, picture: Any, theirs: np.ndarray | None) -> str | None:
    if theirs is None:
        return f"a picture of {picture.size} pixels that it does not take"
    sides = next(iter(facts.inputs.values())).axes[2:]
    try:
        how = Preprocessing(**facts.preparation)
        pixels = in_channel_order(
            fitted(np.atleast_3d(picture), sides, how, as_library=True)[0], how
        )
        mean, std, unit = how.mean or (0.0,), how.std or (1.0,), 255 / how.white
        ours = normalised(pixels, mean, std, unit)
    except InputError:
        return "a scale that they cannot state"
    if ours.shape != (theirs := np.moveaxis(theirs, 0, 2)).shape:
        return f"{ours.shape[:2]} pixels for its {theirs.shape[:2]}"
    levels = np.abs((ours - theirs) * unit * np.array(std))
    if levels.max() <= _MOST_LEVELS and levels.mean() <= _USUAL_LEVELS:
        return None
    return f"pixels that are up to {levels.max():.0f} levels off"


def only_stretches(found: Consulted) -> bool:
    """Tell whether each picture fills the library's input, so that places in it lead back."""

    def is_stretched(picture: Any, ready: np.ndarray) -> bool:
        planes = np.moveaxis(np.atleast_3d(picture), 2, 0), ready
        greens = (Image.fromarray(each[len(each) // 2].astype(np.float32)) for each in planes)
        ours, theirs = (
            np.asarray(each.resize(_COARSE, Image.Resampling.BILINEAR)) for each in greens
        )
        return not np.ptp(ours) or np.corrcoef(ours.ravel(), theirs.ravel())[0, 1] > _ALIKE

    pairs = zip(found.items, found.inputs, strict=True)
    return all(is_stretched(picture, ready) for picture, each in pairs for ready in each.values())
