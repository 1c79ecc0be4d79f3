"""Code that comes with an engine runs only if the caller has opted in."""

import os
from collections.abc import Sequence
from pathlib import Path

from trtsmith.core.tensors import quoted
from trtsmith.errors import InputError
from trtsmith.formats.manifest import Manifest

HOST_CODE = "TRTSMITH_ALLOW_HOST_CODE"
HOW_TO_TRUST = f"Loading it runs code that the plan holds. If you trust it, set {HOST_CODE}=1."


def allows_host_code() -> bool:
    return os.environ.get(HOST_CODE) == "1"


def plugins_for(plan: Path, manifest: Manifest | None, named: Sequence[Path]) -> Sequence[Path]:
    """Return the plugins that the caller named, or with their consent those of the manifest."""
    if named or not manifest or not manifest.plugins:
        return named
    if not allows_host_code():
        names = quoted(Path(each.path).name for each in manifest.plugins)
        raise InputError(
            f"'{plan}' needs the plugins {names}, which can run any code. If you trust them, name "
            f"each with --plugin (plugins=), or set {HOST_CODE}=1."
        )
    return manifest.plugin_files(plan)
