"""Finds, hashes and describes files, with errors that say what is wrong with one."""

import atexit
import contextlib
import gc
import hashlib
import io
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from trtsmith.errors import InputError

PathLike = str | os.PathLike[str]

MAX_SETTINGS_BYTES = 256 << 20

_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"<!doctype": "an HTML page, probably from a failed download; download the file again",
    b"<html": "an HTML page, probably from a failed download; download the file again",
    b"pk\x03\x04": "a zip archive, such as a PyTorch checkpoint; unpack or export it first",
}
# Endings that promise a format. Any other, or none, may name whatever is written.
_FORMATS = re.compile(
    r"\.(np[yz]|onnx|engine|plan|trt|nii|gz|jsonl?|[ct]sv|txt|ya?ml|xml|html?|pdf|xlsx?|parquet|h5"
    r"|hdf5|mat|pkl|pth?|safetensors|avif|bmp|gif|jpe?g|p[bgp]m|png|tiff?|webp|dcm|mp[34]|avi|mkv"
    r"|mov|webm|wav|flac)"
)


def names_another_format(path: PathLike, *suffixes: str) -> bool:
    suffix = Path(path).suffix.lower()
    return suffix not in suffixes and bool(_FORMATS.fullmatch(suffix))


def existing_file(path: PathLike, role: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"The {role} must be a file's path, not a {type(path).__name__}.")
    file = path if isinstance(path, Path) else Path(path)
    if not os.path.isfile(file):
        fault = "is a broken link" if os.path.islink(file) else "does not exist"
        if os.path.exists(file):
            fault = "is a folder" if file.is_dir() else "is a pipe or a device, not a file"
        raise InputError(f"The {role} '{file}' {fault}. Check the path.")
    if not os.access(file, os.R_OK):
        raise InputError(f"The {role} '{file}' cannot be read. Check its permissions.")
    return file


def plugin_files(given: PathLike | Sequence[PathLike]) -> tuple[Path, ...]:
    listed: Any = given if isinstance(given, list | tuple) else [given]
    return tuple(existing_file(path, "plugin library").absolute() for path in listed)


def named_files(value: Any) -> Iterator[Path]:
    """Yield the paths in an option's value. `FILE:NAME` stands for its file."""
    if isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        yield Path(text if os.path.exists(text) else text.rpartition(":")[0] or text)
    elif isinstance(value, list | tuple | Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from named_files(each) if isinstance(each, str | os.PathLike) else ()


def listed_models(arguments: Iterable[Any], role: str) -> list[Any]:
    """Return the models in a function's arguments, each of which is one model or a list of them."""
    lists = (item if isinstance(item, list | tuple) else [item] for item in arguments)
    if models := [model for listed in lists for model in listed]:
        return models
    raise InputError(f"No {role} was given. Name at least one engine or ONNX file.")


@dataclass(frozen=True, eq=False)
class InMemory:
    """One of the items that a caller has in hand. If it is bytes, it opens as a file does."""

    number: int
    content: Any

    def open(self, mode: str) -> io.BytesIO:
        return io.BytesIO(self.content)

    def read_bytes(self) -> bytes:
        return bytes(self.content)

    @property
    def name(self) -> str:
        return f"item {self.number}"

    def __str__(self) -> str:
        return self.name


Readable = Path | InMemory


def head(path: Readable, size: int = 64) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def open_text(path: Path, errors: str = "strict", newline: str | None = None) -> TextIO:
    """Open a text file in UTF-8, or in the UTF-16 or UTF-32 that its first bytes show."""
    return path.open(encoding=json.detect_encoding(head(path, 4)), errors=errors, newline=newline)


def require_small(path: Path) -> Path:
    """Refuse a file of labels or settings that is too large to be read whole."""
    if path.stat().st_size > MAX_SETTINGS_BYTES:
        raise InputError(
            f"'{path}' has more than {MAX_SETTINGS_BYTES >> 20} MiB, the limit for labels and "
            "settings. Check that it is the right file."
        )
    return path


def read_text(path: Path) -> str:
    try:
        with open_text(require_small(path)) as file:
            return file.read()
    except UnicodeError as error:
        raise InputError(f"'{path}' is not text in UTF-8. Save it in that encoding.") from error


def require_beside(file: Path, model: Path) -> None:
    """Refuse a link that a model's file or folder brought along, if it leads out of that folder.

    What lies there would be copied into the result. The hub's cache is made of links, from a
    model's `snapshots` to its own `blobs`, or to those that all models share.
    """
    folder = model if model.is_dir() else model.parent
    homes = {folder.resolve(), *([] if model.is_dir() else [model.resolve().parent])}
    for snapshots in (each for each in folder.resolve().parents if each.name == "snapshots"):
        homes |= {snapshots.parent / "blobs", snapshots.parent.parent / "blobs"}
    if homes.isdisjoint(file.resolve().parents):
        raise InputError(
            f"'{file}' is a link to '{file.resolve()}', outside the model's folder, so it is not "
            "read. If that file belongs to the model, copy it in place of the link."
        )


def unreadable(path: Readable, expected: str) -> InputError:
    """Make the error for a file that is not what it should be, saying what it is instead."""
    start = head(path).lstrip().lower()
    known = (kind for signature, kind in _SIGNATURES.items() if start.startswith(signature))
    kind = next(known, f"{'cut off or damaged' if start else 'empty'}; copy or export it again")
    return InputError(f"'{path}' is not {expected}. It is {kind}.")


def sha256(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def state_of(path: Path) -> tuple[int, ...]:
    """Return what changes whenever a file is written or replaced."""
    with contextlib.suppress(OSError):
        found = path.stat()
        return found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino
    return ()


class Snapshot:
    """Files as they are now. It tells later whether any has been written or replaced."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._states = {file: state_of(file) for file in files}

    def changed(self) -> Path | None:
        return next((file for file, was in self._states.items() if state_of(file) != was), None)

    def require_unchanged(self) -> None:
        if file := self.changed():
            raise InputError(
                f"'{file}' changed while it was being read, so the result might mix two versions. "
                "Run this again, or on a copy that nothing writes to."
            )


def cache_folder(name: str) -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
    return Path(os.environ.get("TRTSMITH_CACHE") or Path(base, "trtsmith")).expanduser() / name


@contextlib.contextmanager
def writing(target: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write '{target}': {error.strerror or error}. "
            "Free some space, close what has it open, or choose a folder that you can write to."
        ) from error


@contextlib.contextmanager
def scratch_folder(within: Path | None = None) -> Iterator[Path]:
    with writing(within or "a temporary folder (see TMPDIR)"):
        folder = tempfile.TemporaryDirectory("-trtsmith", dir=within, ignore_cleanup_errors=True)
    try:
        with folder:
            yield Path(folder.name)
    finally:
        if os.path.exists(folder.name):  # Windows deletes no file while its weights are mapped.
            atexit.register(_delete_unmapped, folder.name)


def _delete_unmapped(folder: str) -> None:
    gc.collect()
    shutil.rmtree(folder, ignore_errors=True)
