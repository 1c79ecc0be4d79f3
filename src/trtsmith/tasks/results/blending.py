"""Turns the calls on a volume's windows into one call on the volume, and scores into labels."""

import functools
from collections.abc import Generator, Iterable

import numpy as np

from trtsmith.core.arrays import Arrays, is_float
from trtsmith.errors import InputError
from trtsmith.formats.records import Decoding
from trtsmith.runtime.batching import Piece
from trtsmith.tasks.kinds.mask import labels_of
from trtsmith.tasks.results.finished import FinishedCall
from trtsmith.tasks.steps.windows import Blender, Tiling


def whole_volumes(
    calls: Iterable[FinishedCall], labelling: Decoding | None
) -> Generator[FinishedCall, None, None]:
    blenders: dict[str, Blender] = {}
    label = functools.partial(labels_of, decoding=labelling) if labelling else None
    for call in calls:
        outputs = call.outputs
        if labelling:
            outputs = {"mask": outputs[labelling.outputs[0]]}
        if not (tiles := call.batch.tiles):
            yield call._replace(outputs=_labelled(outputs, labelling))
            continue
        tiling, is_last = tiles.tiling, call.batch.grid.layout.channels_last
        corners = tiling.corners[tiles.start :][call.rows]
        axes = {name: _class_axis(name, array, tiling, is_last) for name, array in outputs.items()}
        for name, axis in axes.items():
            scores = np.moveaxis(outputs[name], axis, 1) if axis else outputs[name][:, None]
            if name not in blenders:
                blenders[name] = Blender(tiling, scores.shape[1], label)
            for corner, each in zip(corners, scores, strict=False):
                blenders[name].add(corner, each)
        if corners[-1] == tiling.corners[-1]:
            whole = {name: blenders.pop(name).whole() for name in axes}
            if not labelling:
                whole = {
                    n: np.moveaxis(a[None], 1, axes[n]) if axes[n] else a for n, a in whole.items()
                }
            yield call._replace(rows=slice(0, 1), piece=Piece({}, True, 1, 1), outputs=whole)


def _labelled(outputs: Arrays, labelling: Decoding | None) -> Arrays:
    if not labelling:
        return outputs
    scores = outputs["mask"]
    by_class = (
        np.moveaxis(scores, labelling.class_axis, 0) if labelling.class_axis else scores[None]
    )
    return {"mask": labels_of(by_class, labelling)}


def _class_axis(name: str, array: np.ndarray, tiling: Tiling, channels_last: bool) -> int:
    """Return 0 if it has none. Where both ends would suit, it is the input's."""
    window = tuple(tiling.window)
    sides = {0: array.shape[1:], 1: array.shape[2:], 4: array.shape[1:4] if array.ndim == 5 else ()}
    axes = [axis for axis in sides if sides[axis] == window]
    if not (axes and is_float(array.dtype)):
        raise InputError(
            f"The volume {tuple(tiling.size)} needs windows of {window}, and output {name!r} "
            "has no score for each voxel to blend. Build with a --shape that covers the volume."
        )
    return axes[-1 if channels_last else 0]
