"""What `build` and `export` return."""

from dataclasses import dataclass
from pathlib import Path

from trtsmith.core.shapes import Profile
from trtsmith.core.tensors import TensorSpec
from trtsmith.precision.lowering import Mix
from trtsmith.repairs import Repair
from trtsmith.size.accounting import Size
from trtsmith.verification.results import Verification


@dataclass(frozen=True)
class Trial:
    """One option that was weighed, and why it was or was not kept."""

    option: str
    kept: bool
    reason: str
    device_ms: float | None = None


@dataclass(frozen=True)
class ExportResult:
    path: Path
    size_bytes: int
    precision: str
    reference: str  # What ran the source.
    exporter: str | None
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    profiles: tuple[Profile, ...]
    repairs: tuple[Repair, ...]
    mix: Mix
    verification: Verification
    notes: tuple[str, ...]


@dataclass(frozen=True)
class BuildResult(ExportResult):
    manifest_path: Path
    size: Size
    tensorrt: str
    targets: tuple[str, ...]
    exact_profiles: tuple[Profile, ...]
    exact_profile_bytes: int  # What they add to the plan.
    rewrites: dict[str, list[str]]  # The nodes that each rule replaced.
    trials: tuple[Trial, ...]
