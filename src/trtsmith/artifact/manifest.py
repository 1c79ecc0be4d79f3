"""`X.engine.json`: what a plan was built from and for, and what verification found."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trtsmith.core.shapes import Profile, parse_axes
from trtsmith.core.tensors import TensorSpec
from trtsmith.core.trees import is_tree
from trtsmith.errors import InputError

FORMAT_VERSION = 1

# The fields that trtsmith reads back, by their path in the document. All others only inform.
_READ_BACK = {
    "source.sha256": str,
    "source.path": str,
    "plan.sha256": str,
    "tensorrt.flavour": str,
    "tensorrt.version": str,
    "targets": list,
    "recipe.wide": dict,
    "recipe.unquantised": dict,
    "recipe.ranges": dict,
    "recipe.fp16_io": bool,
    "uint8_images.names": list,
    "uint8_images.mean": list,
    "uint8_images.std": list,
    "rewrites": dict,
    "precision": str,
    "independent_samples": bool,
    "verification.engine_executed": bool,
    "verification.tolerance": int | float,
}


def manifest_path(plan: Path) -> Path:
    return plan.with_name(f"{plan.name}.json")


def read_manifest(plan: Path, plan_sha256: str) -> dict[str, Any] | None:
    """The manifest beside a plan, if there is one. It must belong to that plan."""
    path = manifest_path(plan)
    advice = f"Build the engine again, or delete '{path.name}' to load the plan unchecked."
    try:
        manifest = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"The manifest '{path}' cannot be read: {error}. {advice}") from error
    version = _field(manifest, "format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"The manifest '{path}' has format {version}, and this trtsmith reads up to "
            f"{FORMAT_VERSION}. Upgrade trtsmith."
        )
    for key, kind in {"format_version": int, **_READ_BACK}.items():
        if not isinstance(_field(manifest, key), kind):
            raise InputError(f"The manifest '{path}' has no valid {key}. {advice}")
    if not _has_bindings(manifest):
        raise InputError(
            f"The manifest '{path}' has no valid inputs, outputs or profiles. {advice}"
        )
    for key, is_valid in _OPTIONAL.items():
        if key in manifest and not is_valid(manifest[key]):
            raise InputError(f"The manifest '{path}' has no valid {key}. {advice}")
    if manifest["plan"]["sha256"] != plan_sha256:
        raise InputError(
            f"'{plan}' is not the plan that its manifest describes: one of them was replaced, or "
            f"the plan is damaged. {advice}"
        )
    return manifest


def stored_specs(manifest: dict[str, Any], side: str) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(s["name"], s["dtype"], tuple(s["shape"])) for s in manifest[side])


def stored_profiles(manifest: dict[str, Any]) -> tuple[Profile, ...]:
    """In the plan's order: the ranges, and then the exact ones."""
    listed = manifest["profiles"] + manifest["exact_profiles"]
    return tuple({name: parse_axes(axes) for name, axes in each.items()} for each in listed)


def _has_bindings(manifest: dict[str, Any]) -> bool:
    try:
        inputs, outputs = (stored_specs(manifest, side) for side in ("inputs", "outputs"))
        profiles = stored_profiles(manifest)
    except (AttributeError, KeyError, TypeError, ValueError):
        return False
    ranks = {str(spec.name): len(spec.shape) for spec in inputs}
    return (
        all(_are_texts([spec.name, spec.dtype]) for spec in inputs + outputs)
        and all(isinstance(n, int | None) for spec in inputs + outputs for n in spec.shape)
        and bool(profiles)
        and all({name: len(axes) for name, axes in each.items()} == ranks for each in profiles)
    )


def _is_structure(stored: Any) -> bool:
    return stored is None or (
        _are_texts(_field(stored, "positional"))
        and _field(stored, "arguments.kind") == "dict"
        and all(is_tree(stored.get(part)) for part in ("arguments", "result"))
    )


def _are_texts(stored: Any) -> bool:
    return isinstance(stored, list) and all(isinstance(item, str) for item in stored)


def _are_plugins(stored: Any) -> bool:
    return isinstance(stored, list) and all(
        _are_texts([_field(entry, "path"), _field(entry, "sha256")]) for entry in stored
    )


_OPTIONAL: dict[str, Callable[[Any], bool]] = {
    "structure": _is_structure,
    "command": _are_texts,
    "cut_at": _are_texts,
    "preprocessing": lambda stored: isinstance(stored, dict),
    "values": lambda stored: isinstance(stored, dict),
    "plugins": _are_plugins,
}


def _field(document: Any, path: str) -> Any:
    for key in path.split("."):
        document = document.get(key) if isinstance(document, dict) else None
    return document
