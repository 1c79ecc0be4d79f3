"""The files that `run` writes for a bundle that generates."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from trtsmith.core.files import writing
from trtsmith.errors import InputError
from trtsmith.tasks.contract import Answer
from trtsmith.tasks.generating.subtitles import FORMATS, subtitles
from trtsmith.tasks.results.writers import JSON, JsonWriter, keeping_results

SUBTITLES = tuple(f".{kind}" for kind in FORMATS)


def require_format(target: Path, is_speech: bool) -> None:
    if target.suffix.lower() not in (known := (*JSON, *SUBTITLES) if is_speech else JSON):
        raise InputError(
            f"What this bundle generates cannot be written to '{target}'. End the name in "
            f"{' or '.join(known)}."
        )


def save(answers: Iterable[Answer], target: Path, file: Path) -> None:
    """Write the `file` that will become the `target`."""
    if (suffix := target.suffix.lower()) in SUBTITLES:
        for answer in answers:
            with writing(target):
                file.write_bytes(subtitles(answer["segments"], suffix[1:]).encode())
        return
    with contextlib.closing(JsonWriter(target, file, None)) as writer, keeping_results(writer):
        for answer in answers:
            writer.write([answer])
        writer.finish()
