"""Plugin libraries: shared objects, or Python files that register their creators."""

import ctypes
import functools
import runpy
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from trtsmith.core.files import PathLike, existing_file, sha256
from trtsmith.errors import InputError
from trtsmith.tensorrt.flavour import TensorRT

Plugins = PathLike | Sequence[PathLike]


def plugin_files(given: Plugins) -> tuple[Path, ...]:
    listed: Any = given if isinstance(given, list | tuple) else [given]
    return tuple(existing_file(path, "plugin library").absolute() for path in listed)


def recorded_plugins(manifest: dict[str, Any] | None, plan: Path) -> Iterable[Path]:
    """The very files that the engine was built with: beside it, or where they were then."""
    for entry in (manifest or {}).get("plugins", ()):
        places = plan.with_name(Path(entry["path"]).name), Path(entry["path"])
        found = (p for p in places if p.is_file() and sha256([p]) == entry["sha256"])
        if (path := next(found, None)) is None:
            raise InputError(
                f"The engine needs the plugin library '{entry['path']}', which is missing or has "
                "changed. Copy it beside the engine, or name its successor with --plugin."
            )
        yield path.absolute()


@functools.cache  # Also keeps alive what a Python file has registered.
def load_plugin(trt: TensorRT, path: Path) -> Any:
    try:
        if path.suffix.lower() == ".py":
            return runpy.run_path(str(path))
        library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)  # Older ones register as they load.
    except Exception as error:
        raise InputError(
            f"The plugin library '{path}' cannot be loaded: {error}. "
            f"Check that it was made for {trt.title} on this system."
        ) from error
    offers = hasattr(library, "getCreators") or hasattr(library, "getPluginCreators")
    if offers and not trt.api.get_plugin_registry().load_library(str(path)):
        raise InputError(
            f"{trt.title} refused the plugin library '{path}': {trt.take_errors()} "
            "Compile it against this version."
        )
    return library
