"""Gives what earlier releases stored the meaning that it had for them."""

from typing import Any

from trtsmith.formats.options.groups import Preprocessing

Document = dict[str, Any]

_GUESSED = ("probabilities", "detections")


def current_manifest(manifest: Document) -> Document:
    manifest = _with_its_limits(manifest)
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


def _with_its_limits(manifest: Document) -> Document:
    """An output that a release took for probabilities or detections keeps the limit that it got."""
    cases = manifest.get("verification", {}).get("cases") or [{}]
    outputs = [each for each in cases[0].get("outputs", ()) if each.get("rule") in _GUESSED]
    limits = {each["name"]: each["tolerance"] for each in outputs if each.get("tolerance")}
    if not limits or manifest.get("tolerances"):
        return manifest
    return manifest | {"tolerances": limits}


def current_samples(samples: Document) -> Document:
    """The error of probabilities was measured against a whole typical sample."""
    for facts in samples["facts"].values():
        if facts["kind"] in _GUESSED:
            facts["kind"], facts["scales"]["least_floor"] = "values", 1.0
    return samples
