"""Results gathered on disk, so that memory does not grow with their number."""

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from trtsmith.core.arrays import Arrays
from trtsmith.core.tensors import Shape
from trtsmith.data.numpy_files import storable

ORIGINS = "source_files"


class _Part(NamedTuple):
    origin: str
    shape: Shape


class Spool:
    """Each output is joined along axis 0. One whose other axes vary is kept as `OUTPUT/FILE`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._parts: dict[str, list[_Part]] = {}
        self._dtypes: dict[str, np.dtype] = {}

    def _file(self, name: str) -> Path:
        return self._folder / str(list(self._parts).index(name))

    def add(self, outputs: Arrays, origin: str) -> None:
        for name, array in outputs.items():
            array, parts = storable(array), self._parts.setdefault(name, [])
            self._dtypes[name], shape = array.dtype, array.shape
            if parts and parts[-1].origin == origin and parts[-1].shape[1:] == shape[1:]:
                shape = (parts.pop().shape[0] + shape[0], *shape[1:])
            parts.append(_Part(origin, shape))
            with self._file(name).open("ab") as file:
                file.write(array.tobytes())

    def write(self, path: Path, with_origins: bool) -> None:
        with zipfile.ZipFile(path, "w") as archive:
            for name, parts in self._parts.items():
                with self._file(name).open("rb") as file:
                    for key, shape in _members(name, parts):
                        with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                            _copy(file, member, shape, self._dtypes[name])
                self._file(name).unlink()
            if with_origins and ORIGINS not in self._parts:
                parts = next(iter(self._parts.values()))
                origins = [part.origin for part in parts for _ in range((*part.shape, 1)[0])]
                with archive.open(f"{ORIGINS}.npy", "w", force_zip64=True) as member:
                    npy.write_array(member, np.array(origins))


def _members(name: str, parts: Sequence[_Part]) -> Iterator[tuple[str, Shape]]:
    if len({part.shape[1:] for part in parts}) > 1:
        yield from ((f"{name}/{part.origin}", part.shape) for part in parts)
    elif len(parts) == 1:
        yield name, parts[0].shape
    else:
        yield name, (sum(part.shape[0] for part in parts), *parts[0].shape[1:])


def _copy(source: IO[bytes], target: IO[bytes], shape: Shape, dtype: np.dtype) -> None:
    header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy.write_array_header_2_0(target, header)
    left = int(np.prod(shape)) * dtype.itemsize
    while block := source.read(min(left, 1 << 22)):
        left -= target.write(block)
