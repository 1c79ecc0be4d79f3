"""Results gathered on disk, so that memory does not grow with their number."""

import itertools
import math
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from trtsmith.core.arrays import Arrays
from trtsmith.core.tensors import Shape
from trtsmith.runtime.batching import SQUEEZED, Joiner, Piece, no_batch_axis
from trtsmith.tasks.data.numpy_files import key_for, storable

ORIGINS = "source_files"
_PIECE = 1 << 24


class _Rows(NamedTuple):
    """The samples of one file, in an output of one call."""

    origin: str
    rows: range
    size: int  # The call's batch size.
    shape: Shape  # Of the whole output.
    offset: int  # Where that is stored.


class Spool:
    """Joins each output along its batch axis, or keeps it as `OUTPUT/FILE` if that cannot be."""

    def __init__(self, file: IO[bytes], joiner: Joiner) -> None:
        self._file, self._joiner = file, joiner
        self._parts: dict[str, list[_Rows]] = {}
        self._dtypes: dict[str, np.dtype] = {}

    def add(self, piece: Piece, outputs: Arrays, origins: Sequence[str]) -> None:
        """Store a call's outputs. `origins` is the file of all of its samples, or of each."""
        self._last, step = piece, piece.rows // len(origins)
        for name, given in outputs.items():
            array, offset = storable(given), self._file.tell()
            self._dtypes[name] = array.dtype
            self._parts.setdefault(name, []).extend(
                _Rows(origin, range(i * step, (i + 1) * step), piece.size or 0, array.shape, offset)
                for i, origin in enumerate(origins)
            )
            self._file.writelines(each.tobytes() for each in _pieces(array))

    def write(self, path: Path, with_origins: bool) -> None:
        with zipfile.ZipFile(path, "w") as archive:
            for name, parts in self._parts.items():
                for key, axis, members in self._members(name, parts):
                    with archive.open(f"{key_for(key)}.npy", "w", force_zip64=True) as member:
                        self._copy(member, members, axis, self._dtypes[name])
            if with_origins and ORIGINS not in self._parts:
                with archive.open(f"{ORIGINS}.npy", "w", force_zip64=True) as member:
                    npy.write_array(member, np.array([p.origin for p in parts for _ in p.rows]))

    def _members(self, name: str, parts: list[_Rows]) -> Iterator[tuple[str, int | None, list]]:
        """Yield each array's key, the axis to join along, and the parts to join."""
        if len(parts) == 1 and len(parts[0].rows) == parts[0].size:
            yield name, None, parts
            return
        axis = self._joiner.axis(name, [(part.size, part.shape) for part in parts], self._last)
        if axis is None and any(len(part.rows) != part.size for part in parts):
            raise no_batch_axis(name)
        if _alike(parts, axis):
            yield name, axis, parts
            return
        by_origin: dict[str, list[_Rows]] = {}
        for part in parts:
            by_origin.setdefault(f"{name}/{part.origin}", []).append(part)
        for key, own in by_origin.items():
            if len(own) == 1 or _alike(own, axis):
                yield key, axis, own
            else:
                yield from ((f"{key}/{index}", axis, [part]) for index, part in enumerate(own))

    def _copy(self, to: IO[bytes], parts: list[_Rows], axis: int | None, dtype: np.dtype) -> None:
        shape, rows = parts[0].shape, sum(len(part.rows) for part in parts)
        before, after = _around(shape, axis)
        shape = shape if axis is None else (*before, rows, *after)
        header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
        npy.write_array_header_2_0(to, header)
        step = math.prod(after) * dtype.itemsize
        for index, part in itertools.product(range(math.prod(before)), parts):
            self._file.seek(part.offset + (index * part.size + part.rows.start) * step)
            size = step if axis is None else len(part.rows) * step
            to.writelines(self._file.read(min(_PIECE, left)) for left in range(size, 0, -_PIECE))


def _pieces(array: np.ndarray) -> Iterator[np.ndarray]:
    """Cut a large array along its first axes, so that no copy of all of it is made."""
    if array.nbytes <= _PIECE or array.ndim < 2:
        yield array
    else:
        yield from itertools.chain.from_iterable(map(_pieces, array))


def _around(shape: Shape, axis: int | None) -> tuple[Shape, Shape]:
    """Return the axes before the batch's, and those after it."""
    return ((), shape) if axis is None or axis == SQUEEZED else (shape[:axis], shape[axis + 1 :])


def _alike(parts: Sequence[_Rows], axis: int | None) -> bool:
    return axis is not None and len({_around(part.shape, axis) for part in parts}) == 1
