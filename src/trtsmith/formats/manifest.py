"""Reads and writes `X.engine.json`. `docs/manifest.schema.json` is generated from `Manifest`."""

import functools
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from trtsmith.core.files import require_small, sha256
from trtsmith.core.records import plain, to_json
from trtsmith.core.shapes import Profile, Shapes, fit_inputs
from trtsmith.core.staging import write_atomically
from trtsmith.core.state import with_state
from trtsmith.core.tensors import Carry, Default, TensorSpec, state_of
from trtsmith.errors import InputError
from trtsmith.formats import privacy, records, versioned
from trtsmith.formats.migrations import current_manifest
from trtsmith.formats.options.criteria import parse_metrics, parse_tolerances
from trtsmith.formats.options.groups import BuilderSettings, Preprocessing
from trtsmith.formats.padding import PaddedAxis

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What a plan was built from and for, and what verification found.

    A key with a default may be absent, as it only informs or earlier releases did not write it.
    """

    format_version: int
    trtsmith: str = ""
    source: records.SourceRecord
    command: tuple[str, ...] = ()
    plan: records.PlanRecord
    stripped_weights: str | None = None
    samples_sha256: str | None = None
    processor_sha256: str | None = None
    bounded_sha256: str | None = None
    relative_paths: dict[str, str] = field(default_factory=dict)  # From this file's folder.
    made_from: dict[str, Any] | None = None  # What `make` compares.
    tensorrt: records.TensorrtRecord
    targets: tuple[str, ...]
    builder: BuilderSettings | None = None
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    optional_inputs: dict[str, Default] = field(default_factory=dict)
    state: dict[str, Carry] = field(default_factory=dict)
    profiles: tuple[Profile, ...]
    exact_profiles: tuple[Profile, ...]
    sizes: tuple[Shapes, ...] = ()  # Those that `load` compiles ahead.
    uint8_images: records.PixelInputs
    preprocessing: Preprocessing | None = None
    steps: records.Steps | None = None
    structure: dict[str, Any] | None = None
    independent_samples: bool
    precision: str
    narrow_share: float | None = None
    non_finite_outputs: tuple[str, ...] | None = None  # Where the source has NaN or infinity.
    recipe: records.Types
    repairs: tuple[records.Repair, ...] = ()
    lowered: tuple[tuple[str, ...], ...] = ()  # The nodes that TensorRT refused, by round.
    bounds: dict[str, int] = field(default_factory=dict)  # By node, the room for its result.
    padded: tuple[PaddedAxis, ...] = ()  # The plan has these sizes as further outputs.
    cut_at: tuple[str, ...] = ()
    values: dict[str, Any] = field(default_factory=dict)
    plugins: tuple[records.PluginRecord, ...] = ()
    operators: tuple[records.OperatorRecord, ...] = ()
    rewrites: dict[str, list[str]]
    workarounds: tuple[records.Workaround, ...] = ()
    tolerances: dict[str, float] | None = None  # Those that were given, by output or for "*".
    metrics: dict[str, str] = field(default_factory=dict)
    output_kinds: dict[str, str] = field(default_factory=dict)
    work: dict[str, records.Work] = field(default_factory=dict)  # By node, for its roofline.
    trials: tuple[records.Trial, ...] = ()
    notes: tuple[str, ...] = ()
    verification: records.VerificationRecord

    def __post_init__(self) -> None:
        if not fit_inputs(self.all_profiles, self.inputs):
            raise ValueError("its profiles do not fit its inputs")
        if state_of(with_state(self.inputs, self.outputs, self.state)) != self.state:
            raise ValueError("its state does not fit its inputs and outputs")
        if self.structure is not None and not records.is_structure(self.structure):
            raise ValueError("its structure is malformed")
        parse_tolerances(self.tolerances or {})
        parse_metrics(self.metrics)
        Preprocessing(mean=self.uint8_images.mean, std=self.uint8_images.std)

    @property
    def all_profiles(self) -> tuple[Profile, ...]:
        """The profiles in the plan's order: the ranges, and then the exact ones."""
        return self.profiles + self.exact_profiles

    @functools.cached_property
    def verified(self) -> records.Verified:
        return records.Verified(
            self.all_profiles, self.independent_samples, self.narrow_share, self.non_finite_outputs
        )

    @functools.cached_property
    def document(self) -> dict[str, Any]:
        """The JSON. That of a file is whole, with the keys that this release does not know."""
        return plain(self)

    @classmethod
    def read(cls, plan: Path, plan_sha256: str) -> "Manifest | None":
        """Read the manifest beside a plan, if there is one. It must belong to that plan."""
        path = manifest_path(plan)
        advice = f"Build the engine again, or delete '{path.name}' to load the plan unchecked."
        if not os.path.lexists(path):
            return None
        if (manifest := cls.from_file(path, advice)).plan.sha256 != plan_sha256:
            raise InputError(
                f"'{plan}' is not the plan that its manifest describes: one of them was replaced, "
                f"or the plan is damaged. {advice}"
            )
        return manifest

    @classmethod
    def from_file(cls, path: Path, advice: str) -> "Manifest":
        with versioned.reading(f"The manifest '{path}'", advice):
            return cls.of(versioned.parse(require_small(path).read_bytes(), FORMAT_VERSION))

    @classmethod
    def of(cls, document: Any) -> "Manifest":
        manifest = msgspec.convert(current_manifest(privacy.with_local_names(document)), cls)
        vars(manifest)["document"] = document
        return manifest

    def write(self, plan: Path, /, **changes: Any) -> None:
        """Write the manifest beside a plan, with these keys replaced."""
        write_atomically(manifest_path(plan), to_json(self.document | changes).encode())

    def write_for_shipping(self, plan: Path, /, **changes: Any) -> None:
        """Write it without the names of the user's files, unless they asked for those."""
        document = privacy.without_names(plain(self.document | changes))
        write_atomically(manifest_path(plan), to_json(document).encode())

    def locate(self, recorded: str, plan: Path) -> Path:
        """Find a recorded path again: where it lay as seen from the plan, or else where it was."""
        if (relative := self.relative_paths.get(recorded)) is not None:
            moved = os.path.normpath(plan.absolute().parent / relative)
            if os.path.exists(moved) or os.path.isfile(moved.rpartition(":")[0]):
                return Path(moved)
        return Path(recorded)

    def plugin_files(self, plan: Path) -> list[Path]:
        """Find the very plugins that were built with: beside the plan, or where they were then."""
        files = []
        for entry in self.plugins:
            places = plan.with_name(Path(entry.path).name), self.locate(entry.path, plan)
            if not (found := [p for p in places if p.is_file() and sha256([p]) == entry.sha256]):
                raise InputError(
                    f"The engine needs the plugin library '{entry.path}', which is missing or has "
                    "changed. Copy it beside the engine, or name its successor with --plugin."
                )
            files.append(found[0].absolute())
        return files


def relative_paths(paths: Iterable[str], plan: Path) -> dict[str, str]:
    """Spell the absolute ones as seen from the plan's folder, unless they are on another drive."""
    folder = plan.absolute().parent
    near = (path for path in paths if os.path.isabs(path) and Path(path).drive == folder.drive)
    return {path: Path(os.path.relpath(path, folder)).as_posix() for path in near}


def manifest_path(plan: Path) -> Path:
    return plan.with_name(f"{plan.name}.json")
