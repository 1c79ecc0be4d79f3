"""NIfTI volumes as samples, and predictions as volumes again."""

import math
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from trtsmith.core.files import unreadable, writing
from trtsmith.core.shapes import Profile, admits
from trtsmith.errors import InputError
from trtsmith.formats.options.groups import Preprocessing
from trtsmith.tasks.data.layout import Layout
from trtsmith.tasks.data.limits import MAX_ARRAY_BYTES
from trtsmith.tasks.steps.volumes import prepared
from trtsmith.tasks.steps.windows import Tiles, Tiling

SUFFIX = re.compile(r"\.nii(\.gz)?$", re.IGNORECASE)
_DAMAGE = (OSError, EOFError, ValueError, zlib.error, nibabel.spatialimages.HeaderDataError)


@dataclass(frozen=True)
class Grid:
    """Where a case's voxels lie, and how they were cut into samples."""

    case: Path  # Its files' common stem.
    files: Sequence[Path]
    first: Any  # The first modality's image.
    layout: Layout
    alone: bool  # Whether it is the only case.

    def write(self, path: Path, name: str, samples: np.ndarray) -> None:
        """Write an output as a volume. Its channels, if several, become the fourth axis."""
        if samples.ndim == len(self.layout.spec.shape) - 1:  # Labels.
            samples = samples[..., None]
        elif not self.layout.channels_last and samples.ndim > 1:
            samples = np.moveaxis(samples, 1, -1)
        depth = min(2, samples.ndim - 1)
        volume = samples[0] if samples.ndim == 5 else np.moveaxis(samples, 0, depth)
        if volume.ndim != 4 or volume.shape[:3] != self.first.shape[:3]:
            raise InputError(
                f"Output {name!r} has no value for each voxel of {self.first.shape[:3]}, so it is "
                "no volume. Save the outputs in an .npz."
            )
        dtype: Any = np.float32 if "float" in volume.dtype.name else np.int32
        dtype = np.uint8 if volume.dtype == np.uint8 else dtype
        volume = volume[..., 0] if volume.shape[3] == 1 else volume
        image = nibabel.Nifti1Image(volume.astype(dtype, copy=False), self.first.affine)
        unit = int(self.first.header["xyzt_units"]) % 8  # That of space. Only 1 to 3 are defined.
        image.header.set_xyzt_units(unit if unit <= 3 else 0)
        with writing(path):
            image.to_filename(path)


def read_volume(
    case: Path, parts: Sequence[Path], layout: Layout, how: Preprocessing, alone: bool
) -> tuple[np.ndarray, Grid]:
    """Read a case, with its channels last."""
    images = list(map(_open, parts))
    for file, image in zip(parts, images, strict=True):
        if image.shape[:3] != images[0].shape[:3] or not np.allclose(
            image.affine, images[0].affine, atol=1e-3
        ):
            raise InputError(
                f"'{file}' {image.shape} is not on the grid of '{parts[0].name}' "
                f"{images[0].shape}: their sizes or affines differ. Register them first."
            )
    channels = [c for pair in zip(parts, images, strict=True) for c in _channels(*pair)]
    if layout.channels not in (None, len(channels)):
        raise InputError(
            f"The model takes {layout.channels} channels, and '{case}' gives {len(channels)}. "
            "Name the files' endings in the channels' order: --modalities flair,t1,t1ce,t2."
        )
    volume = np.stack([prepared(channel, how, case) for channel in channels], -1)
    return volume, Grid(case, parts, images[0], layout, alone)


def volume_batches(
    volume: np.ndarray, layout: Layout, profiles: Sequence[Profile], how: Preprocessing
) -> Iterator[tuple[np.ndarray, Tiles | None]]:
    """A 2-D model gets the slices along the third axis. A 3-D one gets it whole, if it can."""
    if len(layout.spec.shape) == 4:
        yield layout.arranged(np.moveaxis(volume, 2, 0)), None
        return
    size = volume.shape[:3]
    ranges = [Layout.of([layout.spec], [each], [5]).sides for each in profiles] or [layout.sides]
    if any(admits({"": sides}, {"": size}) for sides in ranges):
        yield layout.arranged(volume[None]), None
        return
    window = [side or own for side, own in zip(layout.optimal, size, strict=True)]
    tiling = Tiling(size, window, how.overlapping, how.blend != "constant")
    for windows, tiles in tiling.cut(volume, layout.batch):
        yield layout.arranged(windows), tiles


def find_cases(
    files: Sequence[Path], modalities: Sequence[str] | None
) -> tuple[dict[Path, list[Path]], list[Path]]:
    """Return the files of each whole case, and the cases that have none of the modalities."""
    if not modalities:
        cases = {file.with_name(SUFFIX.sub("", file.name)): [file] for file in files}
        return cases if len(cases) == len(files) else {file: [file] for file in files}, []
    endings = "|".join(map(re.escape, modalities))
    # The shortest stem leaves the longest ending: post_t1 before t1.
    pattern = re.compile(rf"(?:(.*?)[_.-])??(?:({endings})|[^_.-]*)", re.IGNORECASE | re.DOTALL)
    found: dict[Path, dict[str, Path]] = {}
    for file in files:
        match = pattern.fullmatch(SUFFIX.sub("", file.name))
        assert match
        parts = found.setdefault(file.parent / (match[1] or ""), {})
        if match[2] and (other := parts.setdefault(match[2].lower(), file)) != file:
            raise InputError(f"'{file}' and '{other}' are the same modality. Remove one.")
    strays = [case for case, parts in found.items() if not parts]
    found = {case: parts for case, parts in found.items() if parts}
    for case, parts in (found or {files[0].parent: {}}).items():
        if missing := [name for name in modalities if name not in parts]:
            raise InputError(
                f"The case '{case}' has no file for the modality {', '.join(missing)}. "
                "Add it, or check --modalities."
            )
    return {case: [parts[name] for name in modalities] for case, parts in found.items()}, strays


def _open(file: Path) -> Any:
    try:
        image: Any = nibabel.load(file)
    except (*_DAMAGE, nibabel.filebasedimages.ImageFileError) as error:
        raise unreadable(file, "a NIfTI volume") from error
    if image.ndim not in (3, 4) or image.get_data_dtype().kind not in "iuf":
        raise InputError(f"'{file}' is not a volume of real numbers with 3 or 4 axes. Convert it.")
    if 4 * math.prod(map(int, image.shape)) > MAX_ARRAY_BYTES:
        raise InputError(
            f"'{file}' has {image.shape} voxels, and a volume may take {MAX_ARRAY_BYTES >> 30} GiB "
            "in FP32. Crop it, or split it."
        )
    return image


def _channels(file: Path, image: Any) -> list[np.ndarray]:
    try:
        voxels = image.get_fdata("unchanged", np.float32)
    except _DAMAGE as error:
        raise unreadable(file, "a whole NIfTI volume") from error
    if not np.isfinite(voxels).all():
        raise InputError(f"'{file}' holds NaN or Inf. Replace those voxels, such as with 0.")
    return [voxels] if voxels.ndim == 3 else list(np.moveaxis(voxels, 3, 0))
