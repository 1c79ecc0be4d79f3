"""The command line that makes an engine again, for when TensorRT or the GPU has changed."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from trtsmith.core.shapes import parse_batches, spell
from trtsmith.core.tensors import as_names
from trtsmith.stages.results import BuildResult
from trtsmith.stages.task import Request
from trtsmith.tensorrt.plugins import plugin_files

_PATHS = ("weights", "data", "reference", "calibration", "python")
_VALUES = ("batch", "opset", "tolerance", "calibrator")
_FLAGS = ("allow_pickle", "allow_random", "calibrate_on_noise", "fp16_io")


def command_line(source: str, request: Request, result: BuildResult) -> list[str]:
    """Without `-o`. Arrays that were given from Python cannot be spelled, and are left out."""
    words = ["trtsmith", "build", source]
    for name, value in _options(request, result):
        words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return words


def _options(request: Request, result: BuildResult) -> Iterator[tuple[str, Any]]:
    yield "precision", result.precision
    for profile in result.profiles:
        yield "profile", ";".join(f"{name}={spell(axes)}" for name, axes in profile.items())
    for name in _PATHS:
        if isinstance(path := getattr(request, name), str | os.PathLike):
            yield name, os.path.abspath(path)
    given = {name: getattr(request, name) for name in _VALUES} | request.preprocessing.given()
    if request.images.names:
        given |= {"mean": request.images.mean, "std": request.images.std}
    for name, value in given.items():
        if value is not None:
            joint = ":" if name == "batch" else ","
            yield name, value is True or joint.join(map(str, np.ravel(value)))
    yield from ((name, True) for name in _FLAGS if getattr(request, name))
    if batches := parse_batches(request.batches):
        yield "batches", spell(batches)
    repeated = {
        "cut_at": as_names(request.cut_at),
        "keep_wide": as_names(request.keep_wide),
        "uint8_image": request.images.names,
        "plugin": plugin_files(request.plugins),
        "dtype": [f"{name}={dtype}" for name, dtype in (request.dtypes or {}).items()],
        "values": [f"{name}={spell([*np.ravel(v)])}" for name, v in (request.values or {}).items()],
    }
    yield from ((name, value) for name, values in repeated.items() for value in values)
