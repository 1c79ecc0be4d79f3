"""A plan on disk, with its manifest if it has one."""

import contextlib
import hashlib
import json
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trtsmith.core import commands
from trtsmith.core.files import head, sha256, unreadable
from trtsmith.errors import InputError
from trtsmith.formats.kernels_file import kernels_path
from trtsmith.formats.manifest import Manifest, manifest_path
from trtsmith.formats.processor_file import processor_path
from trtsmith.formats.tensorrt_versions import TITLES

_FLAVOUR_BY_MAGIC = {b"vtrt": "rtx", b"ftrt": "tensorrt", b"ptrt": "tensorrt"}
SUFFIXES = (".engine", ".plan", ".trt")
_HEADER = struct.Struct("<4s12xQ4B")  # The magic number, the plan's size and TensorRT's version.
_LONGEST_METADATA = 16 << 20


def is_plan(path: Path) -> bool:
    """Whether the file is meant as a plan, by its first bytes or else by its name."""
    start, suffix = head(path, 6), path.suffix.lower()
    return start[:4] in _FLAVOUR_BY_MAGIC or start[3:] == b'\0{"' or suffix in SUFFIXES


def weights_path(plan: Path) -> Path:
    """Where a plan without weights finds them."""
    return plan.with_name(f"{plan.name}.onnx")


def samples_path(plan: Path) -> Path:
    return plan.with_name(f"{plan.name}.samples")


def bounded_path(plan: Path) -> Path:
    return plan.with_name(f"{plan.name}.bounded")


def time_saving_files(plan: Path) -> list[Path]:
    """List those beside it that an engine can do without."""
    return [kernels_path(plan), bounded_path(plan), kernels_path(bounded_path(plan))]


def engine_files(plan: Path) -> list[Path]:
    """List the plan and all that may lie beside it."""
    weights = weights_path(plan)
    beside = manifest_path(plan), samples_path(plan), processor_path(plan), *time_saving_files(plan)
    return [plan, *beside, weights, Path(f"{weights}.data")]


def weights_hash(graph: Path) -> str:
    return sha256(path for path in (graph, Path(f"{graph}.data")) if path.is_file())


def split_metadata(content: bytes) -> tuple[dict[str, Any] | None, bytes]:
    """Ultralytics puts a length and that much JSON ahead of the plan."""
    end = 4 + int.from_bytes(content[:4], "little")
    if content[4:5] == b"{" and end <= _LONGEST_METADATA:
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(content[4:end]), content[end:]
    return None, content


def metadata_header(metadata: dict[str, Any]) -> bytes:
    text = json.dumps(metadata).encode()
    return len(text).to_bytes(4, "little") + text


@dataclass(frozen=True)
class PlanFile:
    path: Path
    content: bytes = field(repr=False)  # The plan alone.
    sha256: str
    flavour: str
    version: str
    manifest: Manifest | None
    metadata: dict[str, Any] | None

    @classmethod
    def read(cls, path: Path) -> "PlanFile":
        if not manifest_path(path).exists() and manifest_path(path.resolve()).exists():
            path = path.resolve()  # A link to the plan alone.
        metadata, content = split_metadata(path.read_bytes())
        if content[:4] not in _FLAVOUR_BY_MAGIC or len(content) < _HEADER.size:
            raise unreadable(path, "a TensorRT plan")
        digest = hashlib.sha256(content).hexdigest()
        manifest = Manifest.read(path, digest)
        magic, size, *version = _HEADER.unpack_from(content)
        if len(content) < size and magic == b"vtrt":  # Only RTX's plans are known to have it there.
            raise InputError(
                f"'{path}' is cut off: it has {len(content)} of {size} bytes. Copy it again."
            )
        spelled = "8 or older" if magic == b"ptrt" else ".".join(map(str, version))
        return cls(path, content, digest, _FLAVOUR_BY_MAGIC[magic], spelled, manifest, metadata)

    @property
    def built_with(self) -> str:
        if self.manifest is None:
            return f"{TITLES[self.flavour]} {self.version}"
        targets = ", ".join(self.manifest.targets)
        return f"{TITLES[self.flavour]} {self.manifest.tensorrt.version} for {targets}"

    @property
    def rebuild_command(self) -> str:
        """The recorded command, with this file as its output."""
        manifest = self.manifest
        words = [
            str(manifest.locate(word, self.path)) if word in manifest.relative_paths else word
            for word in manifest.command
        ] if manifest else []  # fmt: skip
        options = words[5:] if words[3:4] == ["-o"] else words[3:]  # It was not always recorded.
        source = words[2] if len(words) > 2 else "SOURCE"
        return commands.join(["trtsmith", "build", source, "-o", str(self.path), *options])
