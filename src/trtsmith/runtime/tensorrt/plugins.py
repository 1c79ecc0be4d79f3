"""Plugin libraries: shared objects, or Python files that register their creators."""

import ctypes
import functools
import runpy
from pathlib import Path
from typing import Any

from trtsmith.errors import InputError
from trtsmith.runtime.tensorrt.flavour import TensorRT


@functools.cache  # Also keeps alive what a Python file has registered.
def load_plugin(trt: TensorRT, path: Path) -> Any:
    try:
        if path.suffix.lower() == ".py":
            return runpy.run_path(str(path))
        # Older ones register as they load. On Windows, mode 0 finds TensorRT's own on the PATH.
        library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL, winmode=0)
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
