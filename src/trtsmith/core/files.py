"""Finds, hashes and describes files, with errors that say what is wrong with one."""

import atexit
import contextlib
import gc
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from trtsmith.errors import InputError

PathLike = str | os.PathLike[str]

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
    file = Path(path)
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


def listed_models(arguments: Iterable[Any], role: str) -> list[Any]:
    """Return the models in a function's arguments, each of which is one model or a list of them."""
    lists = (item if isinstance(item, list | tuple) else [item] for item in arguments)
    if models := [model for listed in lists for model in listed]:
        return models
    raise InputError(f"No {role} was given. Name at least one engine or ONNX file.")


def head(path: Path, size: int = 64) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def unreadable(path: Path, expected: str) -> InputError:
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
