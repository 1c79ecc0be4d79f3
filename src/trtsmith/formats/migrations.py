"""Gives what earlier releases stored the meaning that it had for them."""

from typing import Any

from trtsmith.formats.options.groups import Preprocessing

Document = dict[str, Any]


def current_manifest(manifest: Document) -> Document:
    if "steps" in manifest:
        return current_steps(manifest) | {"steps": current_steps(manifest["steps"])}
    how = manifest.get("preprocessing")
    if how and (how.get("mean") or how.get("std")):  # Before `steps`, white was always 1.
        return manifest | {"preprocessing": {"pixel_scale": 1} | how}
    return manifest


def current_steps(steps: Document | None) -> Any:
    """Before `pixel_scale`, any deviation above 1 with no mean was for pixels up to 255."""
    how = (steps or {}).get("preprocessing") or {}
    if steps and Preprocessing(mean=how.get("mean"), std=how.get("std")).scale_is_ambiguous:
        return steps | {"preprocessing": {"pixel_scale": 255} | how}
    return steps
