"""`--data` as named arrays: .npy and .npz files, folders of them, or arrays from Python."""

import contextlib
import functools
import itertools
import math
import os
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from trtsmith.errors import InputError
from trtsmith.files import existing_file, head, unreadable
from trtsmith.tensors import Arrays, TensorSpec, as_array, by_name, quoted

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

    def _read(self, skip: int, shape: tuple[int, ...]) -> np.ndarray:
        try:
            self._stream.seek(self._start + skip * self.dtype.itemsize)
            content = self._stream.read(math.prod(shape) * self.dtype.itemsize)
            flat = np.frombuffer(content, self.dtype)
            return flat.reshape(shape, order="F" if self._fortran else "C")
        except (*_DAMAGE, MemoryError) as error:
            raise unreadable(self._path, "a whole NumPy file") from error


def data_files(data: Any) -> list[Path]:
    """The files that `data` names, if it is a path."""
    if not isinstance(data, str | os.PathLike):
        return []
    if not Path(data).is_dir():
        return [existing_file(data, "data file")]
    visible = (file for file in Path(data).iterdir() if not file.name.startswith("."))
    if files := sorted(file for file in visible if file.suffix.lower() in (".npy", ".npz")):
        return files
    raise InputError(f"The folder '{data}' holds no .npy or .npz files. Check the path.")


def read_batches(data: Any, specs: Sequence[TensorSpec]) -> Iterator[dict[str, Any]]:
    """One dict of arrays for each file or batch. Each is valid until the next is asked for."""
    if files := data_files(data):
        for file in files:
            with contextlib.ExitStack() as stack:
                yield _open(file, specs, stack)
        return
    single = isinstance(data, Mapping) or hasattr(data, "shape")
    if not single and not isinstance(data, Iterable):
        raise InputError("data takes a path, an array, a dict of arrays, or an iterable of them.")
    for batch in [data] if single else data:
        if isinstance(batch, str | os.PathLike):
            yield from read_batches(batch, specs)
        else:
            yield {name: as_array(name, array) for name, array in by_name(batch, specs).items()}


def replayable(data: Any) -> Any:
    """The data, in a form whose first batch can be read without being used up."""
    return _Replayed(data) if isinstance(data, Iterator) else data


class _Replayed:
    def __init__(self, batches: Iterator[Any]) -> None:
        self._first, self._rest = list(itertools.islice(batches, 1)), batches

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain(self._first, self._rest)


def first_arrays(data: Any) -> list[TensorSpec]:
    """What the first batch holds, for a model that states no inputs. A bare array has no name."""
    if files := data_files(data):
        with contextlib.ExitStack() as stack:
            streams = _streams(files[0], stack)
            data = {name: StoredArray(stream(), files[0]) for name, stream in streams.items()}
    if isinstance(data, Mapping) or hasattr(data, "shape"):
        named = data if isinstance(data, Mapping) else {"": data}
        arrays = {n: a if isinstance(a, StoredArray) else as_array(n, a) for n, a in named.items()}
        return [TensorSpec(name, a.dtype.name, a.shape) for name, a in arrays.items()]
    return first_arrays(next(iter(data), None)) if isinstance(data, Iterable) else []


def _streams(file: Path, stack: contextlib.ExitStack) -> dict[str, Callable[[], IO[bytes]]]:
    """A way to open each array in the file. One that was saved without a name has none."""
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


def _open(file: Path, specs: Sequence[TensorSpec], stack: contextlib.ExitStack) -> dict[str, Any]:
    names, streams = [spec.name for spec in specs], _streams(file, stack)
    if list(streams) == [""]:
        if len(names) != 1:
            raise InputError(
                f"'{file}' holds one array, but the model has the inputs {quoted(names)}. "
                "Save an .npz with those keys."
            )
        streams = {names[0]: streams[""]}
    if missing := [name for name in names if name not in streams]:
        raise InputError(
            f"'{file}' has no array {quoted(missing)}; it holds {quoted(streams) or 'nothing'}. "
            "Key its arrays by the model's names."
        )
    return {name: StoredArray(streams[name](), file) for name in names}


def write_npz(path: Path, arrays: Arrays) -> None:
    """Like `numpy.savez`, which cannot take every name: `file`, for one."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            storable = array.astype(np.float32) if array.dtype.kind == "V" else array  # bfloat16
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, storable, allow_pickle=False)
