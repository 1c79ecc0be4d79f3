"""Keeps the names of the user's files and folders out of a manifest, which is shipped.

The machine that built the engine remembers them in its cache, so that there `inspect` still finds
the source, and an error can still spell the command that builds the engine again.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

from trtsmith.core.cache import CacheEntry
from trtsmith.formats.hub_names import is_hub_name
from trtsmith.formats.options.commands import BuildSpec

Document = dict[str, Any]

_LOCAL_KEYS = ("source", "command", "relative_paths", "plugins", "operators")
_NAMES_A_FILE = re.compile(r"[/\\]|\.[A-Za-z]\w{1,4}$")
_WITH_PATHS = {each.flag: each.name.upper() for each in BuildSpec.declared() if each.kind.files}


def without_names(manifest: Document) -> Document:
    """Put a placeholder for each path, unless the build was asked to record them.

    Notes go too, as they quote files' names and other programs' errors.
    """
    command, source = list(manifest.get("command", ())), manifest["source"]
    if "--record-paths" in command:
        return manifest
    return manifest | {
        "source": source | {"path": _of_source(source["path"]), "files": []},
        "command": list(map(_of_word, ["", *command], command)),
        "relative_paths": {},
        "made_from": None,
        "plugins": [p | {"path": _own_name(p["path"])} for p in manifest.get("plugins", ())],
        "operators": [each | {"function": "FUNCTION"} for each in manifest.get("operators", ())],
        "structure": without_paths(manifest.get("structure")),
        "notes": [],
        "verification": {
            k: [] if k in ("notes", "changed") else v for k, v in manifest["verification"].items()
        },
    }


def disguised(constant: Any) -> Any:
    """Replace a text that may name a file by its hash, which can still be compared."""
    if not (isinstance(constant, str) and _NAMES_A_FILE.search(constant)):
        return constant
    return f"<{hashlib.sha256(constant.encode(errors='replace')).hexdigest()[:16]}>"


def without_paths(part: Any) -> Any:
    """Disguise the constants of a module's arguments and results."""
    if isinstance(part, list):
        return list(map(without_paths, part))
    if not isinstance(part, dict):
        return part
    if part.get("kind") == "constant":
        return part | {"value": disguised(part.get("value"))}
    inner = {k: without_paths(part[k]) for k in part.keys() & {"arguments", "result", "items"}}
    if "defaults" in part:
        inner["defaults"] = {name: disguised(value) for name, value in part["defaults"].items()}
    return part | inner


def without_training_data(metadata: Mapping[str, str]) -> dict[str, str]:
    """Ultralytics' description of a model ends in the path of its data set."""
    described = {"description": metadata.get("description", "").partition(" trained on ")[0]}
    return {key: described.get(key, value) for key, value in metadata.items()}


def _of_source(name: str) -> str:
    return name if is_hub_name(name) or name.startswith("<") else "SOURCE"


def _own_name(plugin: str) -> str:
    """A plugin is shipped with its engine, and found there by this name."""
    return PureWindowsPath(plugin).name


def _of_word(flag: str, word: str) -> str:
    if flag == "build":
        return _of_source(word)
    if flag == "--plugin":
        return _own_name(word)
    if flag == "--operator":
        return f"{word.partition('=')[0]}=FUNCTION"
    return "OUTPUT" if flag == "-o" else _WITH_PATHS.get(flag, word)


def remember_names(manifest: Document) -> None:
    names = {key: manifest[key] for key in _LOCAL_KEYS}
    _entry(without_names(manifest)).write(json.dumps(names).encode())


def with_local_names(manifest: Document) -> Document:
    return manifest | json.loads(_entry(manifest).read() or b"{}")


def _entry(shipped: Document) -> CacheEntry:
    hashes = shipped["plan"]["sha256"], shipped["source"]["sha256"]
    return CacheEntry("builds", *hashes, shipped.get("command"), shipped.get("plugins"))
