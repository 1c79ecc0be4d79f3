"""Reading and writing files without ever leaving a half-written one."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from trtsmith.errors import InputError

PathLike = str | os.PathLike[str]

_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"<!doctype": "an HTML page, probably from a failed download; download the file again",
    b"<html": "an HTML page, probably from a failed download; download the file again",
    b"pk\x03\x04": "a zip archive, such as a PyTorch checkpoint; unpack or export it first",
}


def existing_file(path: PathLike, role: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"The {role} must be a file's path, not a {type(path).__name__}.")
    file = Path(path)
    if not file.is_file():
        fault = "is a folder" if file.is_dir() else "does not exist"
        raise InputError(f"The {role} '{file}' {fault}. Check the path.")
    if not os.access(file, os.R_OK):
        raise InputError(f"The {role} '{file}' cannot be read. Check its permissions.")
    return file


def listed_models(arguments: Iterable[Any], role: str) -> list[Any]:
    """The models in a function's arguments, each of which is one model or a list of them."""
    lists = (item if isinstance(item, list | tuple) else [item] for item in arguments)
    if models := [model for listed in lists for model in listed]:
        return models
    raise InputError(f"No {role} was given. Name at least one engine or ONNX file.")


def head(path: Path, size: int = 64) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def unreadable(path: Path, expected: str) -> InputError:
    """The error for a file that is not what it should be, saying what it is instead."""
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


def cache_folder(name: str) -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
    return Path(os.environ.get("TRTSMITH_CACHE") or Path(base, "trtsmith")).expanduser() / name


class Staging:
    """Output files that appear together when the `with` block succeeds, or not at all.

    Each is written under its final name in a hidden folder beside its place, so that files which
    refer to each other stay right, and is then renamed into place.
    """

    def __init__(self, protect: Iterable[Path] = ()) -> None:
        """`protect` holds the job's own inputs, which no output may replace."""
        self._taken = {path.resolve() for path in protect}
        self._folders: dict[Path, Path] = {}

    def path(self, target: PathLike) -> Path:
        """Where to write the file that will become `target`."""
        target = Path(target)
        if target.is_dir():
            raise InputError(f"The output '{target}' is a folder. Name a file in it.")
        if target.resolve() in self._taken:
            raise InputError(f"This job already reads or writes '{target}'. Choose another name.")
        self._taken.add(target.resolve())
        parent = target.parent.resolve()
        if parent not in self._folders:
            with writing(target):
                parent.mkdir(parents=True, exist_ok=True)
                self._folders[parent] = Path(tempfile.mkdtemp(prefix=".trtsmith-", dir=parent))
        return self._folders[parent] / target.name

    def __enter__(self) -> "Staging":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self._publish()
        finally:
            for folder in self._folders.values():
                shutil.rmtree(folder, ignore_errors=True)

    def _publish(self) -> None:
        # In reverse order of name, `x.engine.json` and `x.onnx.data` land before their main files.
        moves = [
            (file, parent / file.name)
            for parent, folder in self._folders.items()
            for file in sorted(folder.iterdir(), reverse=True)
        ]
        for file, target in moves:
            with writing(target), file.open("r+b") as handle:
                os.fsync(handle.fileno())
        with _one_publisher():
            for file, target in moves:
                with writing(target):
                    file.replace(target)


@contextlib.contextmanager
def _one_publisher() -> Iterator[None]:
    """Keep two jobs from interleaving their renames. Without the lock, hashes still catch it."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            cache_folder("").mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(cache_folder("publish.lock"), timeout=10))
        yield


@contextlib.contextmanager
def writing(target: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write '{target}': {error.strerror or error}. "
            "Free some space, or choose a folder that you can write to."
        ) from error


def write_atomically(target: Path, content: bytes) -> None:
    with Staging() as staging, writing(target):
        staging.path(target).write_bytes(content)


@contextlib.contextmanager
def scratch_folder(within: Path | None = None) -> Iterator[Path]:
    with writing(within or "a temporary folder (see TMPDIR)"):
        folder = tempfile.TemporaryDirectory("-trtsmith", dir=within, ignore_cleanup_errors=True)
    with folder:
        yield Path(folder.name)
