"""Reads and writes what an exported ONNX file carries in its metadata."""

import json
from collections.abc import Mapping

import msgspec

from trtsmith.core.records import plain
from trtsmith.formats import versioned
from trtsmith.formats.migrations import current_steps
from trtsmith.formats.records import Steps, Verified

STEPS, VERIFIED = "trtsmith.steps", "trtsmith.verified"
FORMAT_VERSION = 1
_ADVICE = "Export the model again."


def as_metadata(steps: Steps | None, verified: Verified) -> dict[str, str]:
    records = {STEPS: steps, VERIFIED: verified}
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


def carried_ranges(metadata: Mapping[str, str]) -> Verified | None:
    if VERIFIED not in metadata:
        return None
    with versioned.reading(f"The model's metadata {VERIFIED!r}", _ADVICE):
        return msgspec.convert(versioned.parse(metadata[VERIFIED], FORMAT_VERSION), Verified)
