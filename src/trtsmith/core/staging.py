"""Writes output files without ever leaving a half-written one."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock

from trtsmith.core.files import PathLike, cache_folder, names_another_format, writing
from trtsmith.errors import InputError


class Staging:
    """Output files that appear together when the `with` block succeeds, or not at all.

    Each is written under its final name in a hidden folder beside its place, so that files which
    refer to each other stay right, and is then renamed into place.
    """

    def __init__(self, protect: Iterable[PathLike | None] = ()) -> None:
        """Keep every output from replacing the job's own inputs, which `protect` holds."""
        self._read, self._written = set[str](), set[str]()
        self._folders: dict[Path, Path] = {}
        self._outdated: list[Path] = []
        self.protect(protect)

    def protect(self, paths: Iterable[PathLike | None]) -> None:
        """Add inputs that the job has met meanwhile."""
        self._read.update(map(identity, filter(None, paths)))

    def path(self, target: PathLike, *suffixes: str) -> Path:
        """Return where to write the file that will become `target`. `suffixes` suit its content."""
        _require_replaceable(target := Path(target))
        if suffixes and names_another_format(target, *suffixes):
            raise InputError(
                f"A {target.suffix} file such as '{target}' cannot be written here. "
                f"End its name in {' or '.join(suffixes)}."
            )
        self._require_free(target, self._read, self._written)
        self._written.add(identity(target))
        parent = Path(os.path.realpath(target.parent))
        if parent not in self._folders:
            with writing(target):
                parent.mkdir(parents=True, exist_ok=True)
                # Not mkdtemp: on Windows its files would keep their owner-only rights when moved.
                (folder := parent / f".trtsmith-{secrets.token_hex(6)}").mkdir()
                self._folders[parent] = folder
        return self._folders[parent] / target.name

    @staticmethod
    def _require_free(target: Path, *taken: set[str]) -> None:
        if any(identity(target) in each for each in taken):
            raise InputError(f"This job already reads or writes '{target}'. Choose another name.")

    def drop_unless_written(self, target: Path) -> None:
        """Let a job that succeeds remove this file of an earlier one, or replace it."""
        self._outdated.append(Path(os.path.realpath(target.parent), target.name))

    def if_asked(self, target: PathLike | None) -> Path | None:
        return self.path(target) if target else None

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
            _require_replaceable(target)
            self._require_free(target, self._read)  # A large graph's weights were never claimed.
            with writing(target), file.open("r+b") as handle:
                os.fsync(handle.fileno())
        with _one_publisher():
            for file, target in moves:
                with writing(target):
                    file.replace(target)
            for target in set(self._outdated) - {target for _, target in moves}:
                if identity(target) not in self._read:
                    with writing(target):
                        target.unlink(missing_ok=True)


def identity(path: PathLike) -> str:
    """Return what all names of one file share, through links and in any case of letters."""
    with contextlib.suppress(OSError, ValueError):
        if (found := os.stat(path)).st_ino:
            return f"{found.st_dev}:{found.st_ino}"
    return os.path.normcase(os.path.realpath(path))


def _require_replaceable(target: Path) -> None:
    if os.path.isdir(target):
        raise InputError(f"The output '{target}' is a folder. Name a file in it.")
    stream = os.path.realpath(target.parent) == "/dev"  # /dev/stdout may lead to a plain file.
    if stream or (os.path.exists(target) and not target.is_file()):
        raise InputError(f"The output '{target}' is a pipe or a device. Name a plain file.")


@contextlib.contextmanager
def _one_publisher() -> Iterator[None]:
    """Keep two jobs from interleaving their renames. Without the lock, hashes still catch it."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            cache_folder("").mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(cache_folder("publish.lock"), timeout=10))
        yield


def write_atomically(target: Path, content: bytes) -> None:
    with Staging() as staging, writing(target):
        staging.path(target).write_bytes(content)
