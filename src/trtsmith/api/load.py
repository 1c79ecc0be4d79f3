"""Opening a model file with whatever runs it."""

from collections.abc import Sequence
from typing import Any

from trtsmith.artifact.planfile import is_plan
from trtsmith.core.files import PathLike, existing_file, plugin_files
from trtsmith.core.named_sizes import parse_sizes, resolve_sizes
from trtsmith.errors import InputError
from trtsmith.runtime.engine import CACHED_SHAPES, Engine
from trtsmith.runtime.runner import Runner
from trtsmith.spec.groups import Sizes


def load(
    path: PathLike,
    *,
    device: int | str | None = None,
    cuda_graphs: int = CACHED_SHAPES,
    plugins: PathLike | Sequence[PathLike] = (),
    sizes: Any = None,
) -> Runner:
    """Load an engine on a GPU, or an ONNX file on ONNX Runtime. Call the result to run it.

    Args:
        device: A GPU's index, or `"cpu"` for an ONNX file. The default is the first GPU; an ONNX
            file runs on the CPU if ONNX Runtime cannot use one. The result's `device` says which.
        cuda_graphs: How many input shapes keep a CUDA graph. 0 turns graphs off.
        plugins: Plugin libraries to load, in place of those that the manifest records.
        sizes: The shapes that you will use, such as `[(1, 64), {"ids": "8,32..512+32"}]`. An engine
            has them compiled when `load` returns. The default is those that its build named.
    """
    file = existing_file(path, "model")
    device, named = parse_device(device), Sizes(sizes=sizes).sizes
    if not is_plan(file):
        from trtsmith.onnx_runtime.runner import open_onnx  # Engines load sooner without onnx.

        model = open_onnx(file, device)
        resolve_sizes(named, model.profiles)  # There is nothing to compile, but a mistake shows.
        return model
    if isinstance(device, str):
        raise InputError("An engine runs only on a GPU. For the CPU, load the ONNX model.")
    engine = Engine(file, device or 0, max(cuda_graphs, 0), plugin_files(plugins))
    try:
        if sizes is None and engine._manifest:
            named = parse_sizes(engine._manifest.sizes)
        engine._compile_ahead(resolve_sizes(named, engine.profiles))
    except BaseException:
        engine.close()
        raise
    return engine


def parse_device(device: int | str | None) -> int | str | None:
    if isinstance(device, str) and device.isdecimal():
        return int(device)
    if not (device is None or device == "cpu" or isinstance(device, int)):
        raise InputError(f"{device!r} is not a device. Give a GPU's index, or 'cpu'.")
    return device
