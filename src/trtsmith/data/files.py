"""Reads a file or a folder of one kind as batches of named arrays."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trtsmith.core.files import PathLike, existing_file
from trtsmith.core.shapes import Profile
from trtsmith.core.tensors import TensorSpec
from trtsmith.data import numpy_files
from trtsmith.data.layout import Layout
from trtsmith.errors import InputError
from trtsmith.spec.groups import Preprocessing

_KINDS = {
    "arrays": r"\.np[yz]$",
    "images": r"\.(avif|bmp|gif|jfif|jpe?g|p[bgp]m|png|tiff?|webp)$",
    "volumes": r"\.nii(\.gz)?$",
}


class Batch(dict[str, Any]):
    """Arrays by input name. It is valid until the next batch is asked for."""

    origins: Sequence[str] = ()  # The file of all of its samples, or of each.
    grid: Any = None  # A volume's.


class Files:
    """A file or a folder of one kind, and how its content becomes inputs."""

    def __init__(self, path: PathLike, how: Preprocessing) -> None:
        self.path, self.how = Path(path), how
        self.is_folder = self.path.is_dir()
        by_kind: dict[str | None, list[Path]] = {}
        for file in _walk(self.path) if self.is_folder else [existing_file(path, "data file")]:
            kind = next((k for k, key in _KINDS.items() if re.search(key, file.name, re.I)), None)
            by_kind.setdefault(kind or (None if self.is_folder else "arrays"), []).append(file)
        by_kind.pop(None, None)
        if how.modalities and "volumes" in by_kind:  # Beside them there may be previews.
            by_kind = {"volumes": by_kind["volumes"]}
        if len(by_kind) != 1:
            found = " and ".join(f"{kind} ({files[0].name})" for kind, files in by_kind.items())
            raise InputError(
                f"The folder '{path}' holds {found or 'no arrays, images or volumes'}. "
                "Give one with a single kind: .npy and .npz, images, or NIfTI."
            )
        ((self.kind, self.files),) = by_kind.items()

    def batches(self, specs: Sequence[TensorSpec], profiles: Sequence[Profile]) -> Iterator[Batch]:
        if self.kind == "images":
            from trtsmith.data.images import read_images

            for array, files in read_images(self.files, Layout.of(specs, profiles, [4]), self.how):
                yield self._batch({specs[0].name: array}, files)
        elif self.kind == "volumes":
            from trtsmith.data.volumes import read_volumes

            for array, grid in read_volumes(
                self.files, Layout.of(specs, profiles, [4, 5]), self.how
            ):
                yield self._batch({specs[0].name: array}, [grid.case], grid)
        else:
            for file in self.files:
                with contextlib.ExitStack() as stack:
                    yield self._batch(numpy_files.open_named(file, specs, stack), [file])

    def _batch(self, named: dict[str, Any], files: Sequence[Path], grid: Any = None) -> Batch:
        batch, base = Batch(named), self.path if self.is_folder else self.path.parent
        batch.origins, batch.grid = [file.relative_to(base).as_posix() for file in files], grid
        return batch


def _walk(folder: Path) -> Iterator[Path]:
    """In order of name, and without what is hidden or what macOS adds to archives."""
    seen = set()
    for place, folders, names in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(place))
        visible = (name for name in folders if not name.startswith((".", "__")))
        folders[:] = sorted(n for n in visible if os.path.realpath(Path(place, n)) not in seen)
        yield from (Path(place, name) for name in sorted(names) if not name.startswith("."))
