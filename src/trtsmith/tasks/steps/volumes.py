"""Prepares one channel of a volume: its window, clipping, standardising and its background."""

from pathlib import Path

import numpy as np

from trtsmith.errors import InputError
from trtsmith.formats.options.groups import Preprocessing


def prepared(voxels: np.ndarray, how: Preprocessing, case: Path) -> np.ndarray:
    inside = voxels != 0
    if how.window:
        low, high = how.window
        voxels = ((voxels - low) / (high - low)).clip(0, 1)
    if how.clip:
        voxels = np.clip(voxels, *np.percentile(voxels, how.clip)).astype(np.float32)
        if inside.any() and not voxels.any():
            raise InputError(
                f"'{case}' has so few non-zero voxels that --clip erases them. Widen it."
            )
    if how.standardise and inside.any():
        values = voxels[inside].astype(np.float64)
        voxels = ((voxels - values.mean()) / (values.std() or 1)).astype(np.float32)
    if how.standardise or how.background is not None:
        voxels = np.where(inside, voxels, np.float32(how.background or 0))
    return voxels
