"""Reads and writes what an exported ONNX file carries in its metadata."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from trtsmith.core.records import plain
from trtsmith.core.trees import leaves
from trtsmith.formats import versioned
from trtsmith.formats.migrations import current_steps
from trtsmith.formats.privacy import without_paths
from trtsmith.formats.records import Steps, Verified, is_structure

STEPS, VERIFIED, STRUCTURE = "trtsmith.steps", "trtsmith.verified", "trtsmith.structure"
FORMAT_VERSION = 1
_ADVICE = "Export the model again."


def as_metadata(
    steps: Steps | None, verified: Verified, structure: dict[str, Any] | None = None
) -> dict[str, str]:
    records = {STEPS: steps, VERIFIED: verified, STRUCTURE: without_paths(structure)}
    return {
        key: json.dumps({"format_version": FORMAT_VERSION, **plain(record)})
        for key, record in records.items()
        if record
    }


def carried_steps(metadata: Mapping[str, str]) -> Steps | None:
    if STEPS not in metadata:
        return None
    with versioned.reading(f"The model's metadata {STEPS!r}", _ADVICE):
        return msgspec.convert(
            current_steps(versioned.parse(metadata[STEPS], FORMAT_VERSION)), Steps
        )


def carried_structure(
    metadata: Mapping[str, str], outputs: Collection[str | None]
) -> dict[str, Any] | None:
    """Return how the model's module was called, unless the graph has lost outputs since."""
    if STRUCTURE not in metadata:
        return None
    with versioned.reading(f"The model's metadata {STRUCTURE!r}", _ADVICE):
        structure = versioned.parse(metadata[STRUCTURE], FORMAT_VERSION)
        if not is_structure(structure):
            raise ValueError("it is malformed")
    del structure["format_version"]
    named = (leaf["name"] for _, leaf in leaves(structure["result"]) if leaf["kind"] == "tensor")
    return structure if all(name in outputs for name in named) else None


def carried_ranges(metadata: Mapping[str, str]) -> Verified | None:
    if VERIFIED not in metadata:
        return None
    with versioned.reading(f"The model's metadata {VERIFIED!r}", _ADVICE):
        return msgspec.convert(versioned.parse(metadata[VERIFIED], FORMAT_VERSION), Verified)
