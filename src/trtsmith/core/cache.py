"""Compiled kernels and layer timings, kept on disk. Losing an entry only ever costs time."""

import contextlib
import hashlib
import logging
from pathlib import Path

from trtsmith.core.files import cache_folder
from trtsmith.core.staging import write_atomically
from trtsmith.errors import InputError

log = logging.getLogger(__name__)

FOLDER_LIMIT = 2 << 30


class CacheEntry:
    """One blob, stored behind its checksum so that a damaged one never reaches TensorRT."""

    def __init__(self, kind: str, *key: object) -> None:
        name = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
        self.path = cache_folder(kind) / f"{name}.bin"

    def read(self) -> bytes | None:
        try:
            content = self.path.read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            self.path.touch()
        return content[32:] if hashlib.sha256(content[32:]).digest() == content[:32] else None

    def write(self, blob: bytes) -> None:
        try:
            write_atomically(self.path, hashlib.sha256(blob).digest() + blob)
        except InputError as error:
            log.warning("%s Set TRTSMITH_CACHE to move the cache.", error)
        else:
            _drop_oldest(self.path.parent)


def _drop_oldest(folder: Path) -> None:
    with contextlib.suppress(OSError):
        total = 0
        for file in sorted(folder.glob("*.bin"), key=lambda f: f.stat().st_mtime, reverse=True):
            total += file.stat().st_size
            if total > FOLDER_LIMIT:
                file.unlink()
