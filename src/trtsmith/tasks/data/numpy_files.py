"""NumPy's .npy and .npz files."""

import contextlib
import functools
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from trtsmith.core.arrays import Arrays, is_numpys_own
from trtsmith.core.files import head, unreadable
from trtsmith.core.tensors import TensorSpec, by_name, quoted, required
from trtsmith.errors import InputError
from trtsmith.tasks.data.limits import MAX_ARRAY_BYTES

_DAMAGE = (ValueError, EOFError, OSError, SyntaxError, zipfile.BadZipFile, zlib.error)


class StoredArray:
    """An array in an open .npy stream. Rows are read when asked for, so files may be huge."""

    def __init__(self, stream: IO[bytes], path: Path) -> None:
        self._stream, self._path = stream, path
        try:
            first = npy.read_magic(stream) == (1, 0)
            read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
            self.shape, self._fortran, self.dtype = read_header(stream)
        except Exception as error:  # The header's parser raises many types.
            raise unreadable(path, "a NumPy file") from error
        if self.dtype.hasobject:
            raise InputError(
                f"'{path}' holds pickled objects, which are never loaded. Save numbers."
            )
        self.ndim, self._start = len(self.shape), stream.tell()
        self._whole: np.ndarray | None = None

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        if self._whole is None:
            self._whole = self._read(0, self.shape)
        return self._whole

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        if self._fortran:
            return np.asarray(self)[rows]
        if not isinstance(rows, slice):
            return self[rows.min() : rows.max() + 1][rows - rows.min()]
        start, stop, _ = rows.indices(len(self))
        return self._read(start * math.prod(self.shape[1:]), (stop - start, *self.shape[1:]))

    def require_whole(self) -> None:
        """Read it all, a little at a time, to find any damage now."""
        total, step = math.prod(self.shape), 1 << 20
        for start in range(0, total, step):
            self._read(start, (min(step, total - start),))

    def _read(self, skip: int, shape: tuple[int, ...]) -> np.ndarray:
        if (size := math.prod(shape) * self.dtype.itemsize) > MAX_ARRAY_BYTES:
            raise InputError(
                f"'{self._path}' holds {size / 2**30:.3g} GiB for one call, and the limit is "
                f"{MAX_ARRAY_BYTES >> 30}. Split it into several files."
            )
        try:
            self._stream.seek(self._start + skip * self.dtype.itemsize)
            content = self._stream.read(size)
            flat = np.frombuffer(content, self.dtype)
            return flat.reshape(shape, order="F" if self._fortran else "C")
        except (*_DAMAGE, MemoryError) as error:
            raise unreadable(self._path, "a whole NumPy file") from error


def is_numpy(file: Path) -> bool:
    if not zipfile.is_zipfile(file):
        return head(file, 6) == npy.MAGIC_PREFIX
    with zipfile.ZipFile(file) as archive:
        return any(name.endswith(".npy") for name in archive.namelist())


def key_for(name: str) -> str:
    """Escape what a zip cannot hold in a name, and what would unpack into a parent folder."""
    name = name.encode(errors="backslashreplace").decode().replace("\0", "%00")
    return re.sub(r"(?<![^/\\])\.\.(?=[/\\])", "%2E%2E", name)


def describe(file: Path) -> list[TensorSpec]:
    with contextlib.ExitStack() as stack:
        found = ((name, StoredArray(each(), file)) for name, each in _streams(file, stack).items())
        return [TensorSpec(name, array.dtype.name, array.shape) for name, array in found]


def _streams(file: Path, stack: contextlib.ExitStack) -> dict[str, Callable[[], IO[bytes]]]:
    """Return a way to open each array in the file. One that was saved without a name has none."""
    if head(file, 2) != b"PK":
        return {"": lambda: stack.enter_context(file.open("rb"))}

    def enter(opener: Callable[[Any], Any], what: Any) -> Any:
        try:
            return stack.enter_context(opener(what))
        except (*_DAMAGE, RuntimeError) as error:
            raise InputError(f"'{file}' is cut off or damaged. Save or copy it again.") from error

    archive = enter(zipfile.ZipFile, file)
    members = {name.removesuffix(".npy"): name for name in archive.namelist()}
    if list(members) == ["arr_0"]:
        members = {"": members["arr_0"]}
    return {name: functools.partial(enter, archive.open, m) for name, m in members.items()}


def open_named(
    file: Path, specs: Sequence[TensorSpec], stack: contextlib.ExitStack
) -> dict[str, Any]:
    names, streams = [spec.name for spec in specs], _streams(file, stack)
    needed = [spec.name for spec in required(specs)]
    if list(streams) == [""]:
        if len(needed) != 1:
            raise InputError(
                f"'{file}' holds one array, but the model has the inputs {quoted(names)}. "
                "Save an .npz with those keys."
            )
        streams = {needed[0]: streams[""]}
    streams = {name: streams[key_for(name)] for name in names if key_for(name) in streams} | streams
    if missing := [name for name in needed if name not in streams]:
        raise InputError(
            f"'{file}' has no array {quoted(missing)}; it holds {quoted(streams) or 'nothing'}. "
            "Key its arrays by the model's names."
        )
    return by_name({n: StoredArray(streams[n](), file) for n in names if n in streams}, specs)


def storable(array: np.ndarray) -> np.ndarray:
    """Widen bfloat16 and float8, which NumPy's files do not know."""
    return array if is_numpys_own(array.dtype) else array.astype(np.float32)


def write_npz(path: Path, arrays: Arrays) -> None:
    """Do as `numpy.savez`, which cannot take every name: `file`, for one."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, storable(array), allow_pickle=False)
