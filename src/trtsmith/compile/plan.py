"""A built plan, and the TensorRT that built it."""

from dataclasses import dataclass
from pathlib import Path

from trtsmith.core.shapes import Profile
from trtsmith.core.tensors import TensorSpec
from trtsmith.core.values import ValueRanges
from trtsmith.tensorrt import flavour


@dataclass(frozen=True)
class Toolchain:
    flavour: str
    version: str
    targets: tuple[str, ...]
    runs_here: bool  # Whether this machine has a GPU that the plans are meant for.
    plugins: tuple[Path, ...] = ()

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
