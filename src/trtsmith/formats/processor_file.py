"""Stores a pretrained model's processor: in `X.engine.processor`, or in an ONNX file's metadata."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import msgspec

from trtsmith.errors import InputError
from trtsmith.formats import versioned
from trtsmith.formats.processor import FORMAT_VERSION, Processor

METADATA_KEY = "trtsmith.processor"


def processor_path(plan: Path) -> Path:
    return plan.with_name(f"{plan.name}.processor")


def as_json(processor: Processor) -> bytes:
    return msgspec.json.encode(processor)


def parse_processor(stored: str | bytes, where: str) -> Processor:
    with versioned.reading(where, "Build the model again."):
        return msgspec.convert(versioned.parse(stored, FORMAT_VERSION), Processor)


def carried_processor(metadata: Mapping[str, str]) -> Processor | None:
    stored = metadata.get(METADATA_KEY)
    return parse_processor(stored, f"The model's metadata {METADATA_KEY!r}") if stored else None


def read_processor(plan: Path, sha256: str) -> Processor:
    """Read the processor beside a plan. It must be the one that the manifest names."""
    file = processor_path(plan)
    stored = file.read_bytes() if file.is_file() else b""
    if hashlib.sha256(stored).hexdigest() != sha256:
        raise InputError(
            f"'{file}' is missing, or belongs to another build. It holds the model's tokenizer "
            "and labels. Copy it with the engine, or build again."
        )
    return parse_processor(stored, f"'{file}'")
