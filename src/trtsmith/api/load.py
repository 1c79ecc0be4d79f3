"""Opening a model file with whatever runs it."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trtsmith.api.predict import predict
from trtsmith.core.files import PathLike, existing_file
from trtsmith.errors import InputError
from trtsmith.formats import generation
from trtsmith.formats.bundle import is_bundle, read_bundle
from trtsmith.formats.options.commands import LoadSpec
from trtsmith.formats.options.named_sizes import parse_sizes, resolve_sizes
from trtsmith.formats.planfile import bounded_path, is_plan
from trtsmith.runtime.bounded import BoundedFirst
from trtsmith.runtime.bundle import Bundle
from trtsmith.runtime.engine import CACHED_SHAPES, Engine
from trtsmith.runtime.generator import TextGenerator
from trtsmith.runtime.runner import Runner
from trtsmith.verification.without_source import first_check, needs_first_check


def load(
    path: PathLike,
    *,
    device: int | str | None = None,
    cuda_graphs: int = CACHED_SHAPES,
    plugins: PathLike | Sequence[PathLike] = (),
    sizes: Any = None,
) -> Runner:
    """Load an engine on a GPU, or an ONNX file on ONNX Runtime. Call the result to run it.

    An engine that has never been executed first runs its stored samples, once. If it misses, that
    raises `ToleranceError`.

    Args:
        device: A GPU's index, or `"cpu"` for an ONNX file. The default is the first GPU; an ONNX
            file runs on the CPU if ONNX Runtime cannot use one. The result's `device` says which.
        cuda_graphs: How many input shapes keep a CUDA graph. 0 turns graphs off.
        plugins: The plugin libraries that the engine needs. They run code, so those that came with
            it are not loaded unasked.
        sizes: The shapes that you will use, such as `[(1, 64), {"ids": "8,32..512+32"}]`. An engine
            has them compiled when `load` returns. The default is those that its build named.
    """
    model = _opened(path, device, cuda_graphs, plugins, sizes)
    model._predict = predict
    return model


def _opened(path: PathLike, device: Any, cuda_graphs: int, plugins: Any, sizes: Any) -> Runner:
    if is_bundle(path):
        if sizes:
            raise InputError(
                "A bundle's parts compile the sizes that their builds named. Drop `sizes`."
            )
        how: Any = {
            "device": device,
            "cuda_graphs": cuda_graphs,
            "plugins": plugins,
            "sizes": sizes,
        }
        index = read_bundle(Path(path))
        kind = TextGenerator if index.task == generation.TASK else Bundle
        return kind(Path(path), index, functools.partial(load, **how))
    file = existing_file(path, "model")
    spec = LoadSpec(device=device, cuda_graphs=cuda_graphs or 0, plugins=plugins, sizes=sizes)
    if not is_plan(file):
        from trtsmith.runtime.onnxruntime.runner import (
            open_onnx,  # Engines load sooner without onnx.
        )

        model = open_onnx(file, spec.device)
        resolve_sizes(spec.sizes, model.profiles)  # Nothing is compiled, but a mistake shows.
        return model
    engine, named = _proven_engine(file, spec), spec.sizes
    try:
        if sizes is None and engine._manifest:
            named = parse_sizes(engine._manifest.sizes)
        engine._compile_ahead(resolve_sizes(named, engine.profiles))
    except BaseException:
        engine.close()
        raise
    return engine


def _proven_engine(file: Path, spec: LoadSpec) -> Engine:
    if isinstance(gpu := spec.device or 0, str):
        raise InputError("An engine runs only on a GPU. For the CPU, load the ONNX model.")
    kind = BoundedFirst if any(bounded_path(p).exists() for p in (file, file.resolve())) else Engine
    opened = functools.partial(kind, file, gpu, max(spec.cuda_graphs, 0), spec.plugins)
    if not needs_first_check(engine := opened()):
        return engine
    with engine:  # The check takes the memory of the largest shapes, so this one is not kept.
        first_check(engine)
    return opened()
