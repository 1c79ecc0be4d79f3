"""Reads and writes the steps that an exported ONNX file carries in its metadata."""

import json
from collections.abc import Mapping

import msgspec

from trtsmith.artifact.records import Steps
from trtsmith.core.records import plain
from trtsmith.errors import InputError

KEY, FORMAT_VERSION = "trtsmith.steps", 1


def as_metadata(steps: Steps) -> dict[str, str]:
    return {KEY: json.dumps({"format_version": FORMAT_VERSION, **plain(steps)})}


def carried_steps(metadata: Mapping[str, str]) -> Steps | None:
    if KEY not in metadata:
        return None
    try:
        document = json.loads(metadata[KEY])
        if (version := document["format_version"]) <= FORMAT_VERSION:
            return msgspec.convert(document, Steps)
    except (LookupError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise InputError(
            f"The model's metadata {KEY!r} is damaged ({error}). Export the model again."
        ) from error
    raise InputError(
        f"The model's metadata {KEY!r} has format {version}, and this trtsmith reads up to "
        f"{FORMAT_VERSION}. Upgrade trtsmith."
    )
