"""Reads a file or a folder of one kind as batches of named arrays."""

import contextlib
import copy
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trtsmith.core.files import PathLike, existing_file
from trtsmith.core.shapes import Profile
from trtsmith.core.tensors import TensorSpec, some_names
from trtsmith.data import numpy_files
from trtsmith.data.layout import Layout
from trtsmith.errors import InputError
from trtsmith.spec.groups import Preprocessing

log = logging.getLogger(__name__)

_CLUTTER = re.compile(r"\..*|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini", re.DOTALL)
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
        self.is_folder, self.notes = os.path.isdir(path), list[str]()
        found = list(_walk(self.path)) if self.is_folder else [existing_file(path, "data file")]
        by_kind: dict[str | None, list[Path]] = {}
        for file in found:
            kind = next((k for k, key in _KINDS.items() if re.search(key, file.name, re.I)), None)
            by_kind.setdefault(kind, []).append(file)
        if by_kind.pop(None, None) and not self.is_folder and numpy_files.is_numpy(self.path):
            by_kind = {"arrays": found}
        if how.modalities and "volumes" in by_kind:  # Beside them there may be previews.
            by_kind = {"volumes": by_kind["volumes"]}
        if len(by_kind) != 1:
            held = " and ".join(f"{kind} ({files[0].name})" for kind, files in by_kind.items())
            raise InputError(
                f"'{path}' holds {held or 'no kind of data that can be read'}. Give one kind: "
                "arrays (.npy, .npz), images (such as .png, .jpg, .tif) or NIfTI (.nii, .nii.gz)."
            )
        ((self.kind, files),) = by_kind.items()
        self.files = [existing_file(file, "data file") for file in files]
        self._leave_out("Files of other kinds", sorted(set(found) - set(files)))
        if self.kind == "volumes":
            from trtsmith.data.volumes import find_cases

            self._cases, strays = find_cases(files, how.modalities)
            self._leave_out("Cases with none of the --modalities", strays)

    def _leave_out(self, what: str, paths: Sequence[Path]) -> None:
        if paths:
            self._note(f"{what} are left out ({len(paths)}): {some_names(map(self._name, paths))}.")

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
            log.warning("%s", note)

    def _name(self, file: Path) -> str:
        return file.relative_to(self.path if self.is_folder else self.path.parent).as_posix()

    def thinned(self, most: int) -> "Files":
        """Return at most so many of the files, evenly spread. Of volumes, an eighth as many."""

        def spread(items: list[Any], count: int) -> list[Any]:
            return (
                [items[i * len(items) // count] for i in range(count)]
                if len(items) > count
                else items
            )

        fewer = copy.copy(self)
        fewer.files = spread(self.files, most)
        if self.kind == "volumes":
            fewer._cases = dict(spread(list(self._cases.items()), max(most // 8, 1)))
        return fewer

    def batches(self, specs: Sequence[TensorSpec], profiles: Sequence[Profile]) -> Iterator[Batch]:
        if self.kind == "images":
            from trtsmith.data.images import read_images

            layout = Layout.of(specs, profiles, [4])
            for array, files in read_images(self.files, layout, self.how, self._note):
                yield self._batch({specs[0].name: array}, files)
        elif self.kind == "volumes":
            from trtsmith.data.volumes import read_volumes

            layout = Layout.of(specs, profiles, [4, 5])
            for array, grid in read_volumes(self._cases, layout, self.how):
                yield self._batch({specs[0].name: array}, [grid.case], grid)
        else:
            for file in self.files:
                with contextlib.ExitStack() as stack:
                    yield self._batch(numpy_files.open_named(file, specs, stack), [file])

    def _batch(self, named: dict[str, Any], files: Sequence[Path], grid: Any = None) -> Batch:
        batch = Batch(named)
        batch.origins, batch.grid = list(map(self._name, files)), grid
        return batch


def _walk(folder: Path) -> Iterator[Path]:
    """Yield the files in order of name, without what is hidden or what systems add."""

    def refuse(error: OSError) -> None:
        raise InputError(f"The folder '{error.filename}' cannot be read. Check its permissions.")

    seen = set()
    for place, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(os.path.realpath(place))
        visible = (name for name in folders if not _CLUTTER.fullmatch(name))
        folders[:] = sorted(n for n in visible if os.path.realpath(Path(place, n)) not in seen)
        yield from (Path(place, name) for name in sorted(names) if not _CLUTTER.fullmatch(name))
