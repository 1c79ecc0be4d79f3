"""A built plan, and the TensorRT that built it."""

from dataclasses import dataclass
from pathlib import Path

from trtsmith.core.shapes import Profile, ValueRanges
from trtsmith.core.tensors import TensorSpec
from trtsmith.formats.planfile import weights_path
from trtsmith.formats.tensorrt_versions import TITLES, Version, parse_version


@dataclass(frozen=True)
class Toolchain:
    flavour: str
    version: str
    targets: tuple[str, ...]
    runs_here: bool  # Whether this machine has a GPU that the plans are meant for.
    plugins: tuple[Path, ...] = ()
    updates_in_place: bool = False  # Whether it can write a token into a cache.

    @property
    def compiles_at_run_time(self) -> bool:
        """Whether kernels are compiled on first use, and not chosen by timing them in the build."""
        return self.flavour == "rtx"

    @property
    def parser_version(self) -> Version | None:
        """That of TensorRT proper, whose gaps are listed. RTX is only ever asked."""
        return None if self.flavour == "rtx" else parse_version(self.version)

    @property
    def title(self) -> str:
        return f"{TITLES[self.flavour]} {self.version}"


@dataclass(frozen=True)
class Plan:
    path: Path
    size: int
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    profiles: tuple[Profile, ...]
    values: ValueRanges  # Of its shape inputs.
    notes: tuple[str, ...] = ()

    def delete(self) -> None:
        for path in (self.path, weights_path(self.path)):
            path.unlink(missing_ok=True)
