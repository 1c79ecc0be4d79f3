"""`--data` as batches of named arrays, whatever it holds."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trtsmith.core.arrays import as_array
from trtsmith.core.files import PathLike, existing_file
from trtsmith.core.shapes import Profile
from trtsmith.core.tensors import TensorSpec, by_name
from trtsmith.data import numpy_files as arrays
from trtsmith.data.layout import Layout
from trtsmith.errors import InputError
from trtsmith.steps.preprocessing import FOR_IMAGES, FOR_VOLUMES, Preprocessing

_KINDS = {
    "arrays": r"\.np[yz]$",
    "images": r"\.(avif|bmp|gif|jfif|jpe?g|p[bgp]m|png|tiff?|webp)$",
    "volumes": r"\.nii(\.gz)?$",
}
_OPTIONS = {"arrays": (), "images": FOR_IMAGES, "volumes": FOR_VOLUMES}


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

    def __fspath__(self) -> str:
        return str(self.path)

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
                    yield self._batch(arrays.open_named(file, specs, stack), [file])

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


def opened(data: Any, how: Preprocessing) -> Any:
    """Paths get their preprocessing, and an iterator's first batch can be read more than once."""
    if isinstance(data, str | os.PathLike):
        return Files(data, how)
    if isinstance(data, list | tuple) and all(isinstance(each, str | os.PathLike) for each in data):
        return [Files(each, how) for each in data]
    return _Replayed(data) if isinstance(data, Iterator) else data


class _Replayed:
    def __init__(self, batches: Iterator[Any]) -> None:
        self._first, self._rest = list(itertools.islice(batches, 1)), batches

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain(self._first, self._rest)


def _files_in(data: Any) -> list[Files]:
    listed = opened(data, Preprocessing()) if isinstance(data, str | Path) else data
    return [
        each
        for each in (listed if isinstance(listed, list) else [listed])
        if isinstance(each, Files)
    ]


def data_files(data: Any) -> list[Path]:
    return [file for each in _files_in(data) for file in each.files]


def refuse_idle_options(data: Any, names: Iterable[str]) -> None:
    """An option that the data's kind ignores would leave the user with other inputs than meant."""
    used = {name for each in _files_in(data) for name in _OPTIONS[str(each.kind)]}
    for name in (name for name in names if name not in used):
        kind = "--uint8-image, or to images" if name in ("mean", "std") else "images"
        raise InputError(
            f"Options such as --{name} apply to {'volumes' if name in FOR_VOLUMES else kind} in "
            "--data, and there are none. Leave it out."
        )


def read_batches(
    data: Any, specs: Sequence[TensorSpec], profiles: Sequence[Profile] = ()
) -> Iterator[Batch]:
    """`profiles` give images their size."""
    if isinstance(data, str | os.PathLike):
        yield from _files_in(data if isinstance(data, Files) else Path(data))[0].batches(
            specs, profiles
        )
    elif isinstance(data, Mapping) or hasattr(data, "shape"):
        yield Batch({name: as_array(name, array) for name, array in by_name(data, specs).items()})
    elif isinstance(data, Iterable):
        for batch in data:
            plain = not isinstance(batch, str | os.PathLike)
            yield from read_batches(by_name(batch, specs) if plain else batch, specs, profiles)
    else:
        raise InputError("data takes a path, an array, a dict of arrays, or an iterable of them.")


def first_arrays(data: Any) -> list[TensorSpec]:
    """What the first batch holds, for a model that states no inputs. A bare array has no name."""
    if found := _files_in(data):
        if found[0].kind != "arrays":
            return [TensorSpec("", "float32", (None,))]
        return arrays.describe(found[0].files[0])
    if isinstance(data, Mapping) or hasattr(data, "shape"):
        named = data if isinstance(data, Mapping) else {"": data}
        listed = ((name, as_array(name, array)) for name, array in named.items())
        return [TensorSpec(name, array.dtype.name, array.shape) for name, array in listed]
    return first_arrays(next(iter(data), None)) if isinstance(data, Iterable) else []
