"""A plan on disk, with its manifest if it has one."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trtsmith.engine.flavour import TITLES
from trtsmith.engine.manifest import read_manifest
from trtsmith.files import head, unreadable

_FLAVOUR_BY_MAGIC = {b"vtrt": "rtx", b"ftrt": "tensorrt", b"ptrt": "tensorrt"}
_SUFFIXES = {".engine", ".plan", ".trt"}


def is_plan(path: Path) -> bool:
    """Whether the file is meant as a plan, by its first bytes or else by its name."""
    return head(path, 4) in _FLAVOUR_BY_MAGIC or path.suffix.lower() in _SUFFIXES


@dataclass(frozen=True)
class PlanFile:
    path: Path
    content: bytes = field(repr=False)
    sha256: str
    flavour: str
    manifest: dict[str, Any] | None

    @classmethod
    def read(cls, path: Path) -> "PlanFile":
        content = path.read_bytes()
        if content[:4] not in _FLAVOUR_BY_MAGIC:
            raise unreadable(path, "a TensorRT plan")
        digest = hashlib.sha256(content).hexdigest()
        manifest = read_manifest(path, digest)
        return cls(path, content, digest, _FLAVOUR_BY_MAGIC[content[:4]], manifest)

    @property
    def built_with(self) -> str:
        if self.manifest is None:
            return TITLES[self.flavour]
        targets = ", ".join(map(str, self.manifest["targets"]))
        return f"{TITLES[self.flavour]} {self.manifest['tensorrt']['version']} for {targets}"
