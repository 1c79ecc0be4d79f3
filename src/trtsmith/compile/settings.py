"""What goes into a build, and what comes out of it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trtsmith.core.shapes import Profile
from trtsmith.core.tensors import TensorSpec
from trtsmith.core.values import ValueRanges
from trtsmith.errors import InputError
from trtsmith.tensorrt import flavour


@dataclass(frozen=True)
class Settings:
    """What the user asked of the builder."""

    workspace: int | None = None
    optimization_level: int | None = None
    targets: tuple[str, ...] = ()
    flavour: str | None = None
    aux_streams: int | None = None
    edge_masks: bool = True
    refit: bool = False
    strip_weights: bool = False
    plugins: tuple[Path, ...] = ()
    values: ValueRanges = field(default_factory=dict)  # For the inputs that prove to be shapes.

    @classmethod
    def parse(
        cls,
        workspace: int | str | None,
        level: int | None,
        targets: Sequence[str],
        wish: str | None,
    ) -> "Settings":
        if level is not None and level not in range(6):
            raise InputError(f"There is no optimisation level {level}. Choose from 0 to 5.")
        listed = targets if isinstance(targets, str) else ",".join(targets)
        names = (re.sub(r"[._ ]", "", name.lower()) for name in listed.split(",") if name)
        unique = tuple(dict.fromkeys(f"sm{name}" if name.isdigit() else name for name in names))
        if flavour.PORTABLE in unique and len(unique) > 1:
            raise InputError("The target 'portable' cannot be combined with others. Drop one.")
        return cls(None if workspace is None else parse_bytes(workspace), level, unique, wish)


def parse_bytes(size: int | str) -> int:
    """Read a count of bytes, or a size such as `512M` or `2GiB`. Units are powers of 1024."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([KMG])I?)?B?", str(size).upper())
    if not match:
        raise InputError(f"{size!r} is not a size. Write it like 512M or 2G.")
    return int(float(match[1]) * 1024 ** " KMG".index(match[2] or " "))


@dataclass(frozen=True)
class Toolchain:
    """The TensorRT that builds, and the GPUs that it builds for."""

    flavour: str
    version: str
    targets: tuple[str, ...]
    runs_here: bool  # Whether this machine has a GPU that the plans are meant for.

    @property
    def title(self) -> str:
        return f"{flavour.TITLES[self.flavour]} {self.version}"


@dataclass(frozen=True)
class Plan:
    path: Path
    size: int
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    profiles: tuple[Profile, ...]
    values: ValueRanges  # Of its shape inputs.
