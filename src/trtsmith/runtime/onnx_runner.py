"""An ONNX model on ONNX Runtime."""

import concurrent.futures
import logging
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from trtsmith import threads
from trtsmith.errors import ExecutionError, InputError, UnavailableError
from trtsmith.graph import io
from trtsmith.graph.describe import input_specs, output_specs, precision_of
from trtsmith.graph.rounding import has_narrow_floats, with_true_rounding
from trtsmith.runtime.runner import Runner
from trtsmith.shapes import any_size, choose_profile
from trtsmith.tensors import Arrays, conform_all

log = logging.getLogger(__name__)

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_SILENT = 4  # Failures arrive as exceptions; ONNX Runtime would also print them.


class OnnxRunner(Runner):
    def __init__(
        self, model: ir.Model, path: Path | None = None, *, literal: bool, gpu: int | None = None
    ) -> None:
        """Run `model`, which is read from `path` if that holds it unchanged.

        A literal runner is for judging: it runs each node as written, with no fusions, and
        Ctrl-C stops it in mid-run.
        """
        self.inputs, self.outputs = input_specs(model), output_specs(model)
        if odd := [
            s for s in self.inputs + self.outputs if np.dtype(s.dtype).type.__module__ != "numpy"
        ]:
            raise InputError(
                f"{odd[0].name!r} is {odd[0].dtype}, which ONNX Runtime cannot pass to NumPy. "
                "Export the model with FP32 or FP16 inputs and outputs."
            )
        self.precision = precision_of(model)
        self.profiles = (any_size(self.inputs),)
        self._literal = literal
        rounded = gpu is None and has_narrow_floats(model)
        if rounded:
            model, path = with_true_rounding(model), None
        self._session = _open_session(model, path, literal or rounded, gpu)
        provider = self._session.get_providers()[0]
        if gpu is not None and provider != CUDA:
            raise UnavailableError(
                "ONNX Runtime's CUDA provider did not load. Install onnxruntime-gpu in place of "
                "onnxruntime, with the CUDA and cuDNN that it needs, or choose the CPU."
            )
        self.device = f"ONNX Runtime {onnxruntime.__version__}, {provider}" + (
            ", 16-bit rounding emulated" if rounded else ""
        )

    def __call__(self, inputs: Any) -> Arrays:
        session = self._session
        if session is None:
            raise InputError("The model is closed. Load it again.")
        feeds = conform_all(self.inputs, inputs)
        choose_profile(self.profiles, {name: array.shape for name, array in feeds.items()})
        names = [spec.name for spec in self.outputs]
        options = onnxruntime.RunOptions()
        options.log_severity_level = _SILENT
        try:
            if not self._literal:
                return dict(zip(names, session.run(names, feeds, options), strict=True))
            with concurrent.futures.ThreadPoolExecutor(1) as thread:
                try:
                    arrays = threads.start(
                        thread, lambda: session.run(names, feeds, options)
                    ).result()
                finally:
                    options.terminate = True
            return dict(zip(names, arrays, strict=True))
        except Exception as error:  # ONNX Runtime's errors share no base class.
            shapes = ", ".join(f"{name!r} {array.shape}" for name, array in feeds.items())
            raise ExecutionError(
                f"ONNX Runtime cannot run the model on {shapes}: {_reason(error)} "
                "Check that the model takes this size and these values."
            ) from error

    def close(self) -> None:
        self._session = None


def open_onnx(path: Path, device: int | str | None) -> OnnxRunner:
    """For speed: on the GPU if ONNX Runtime can use one, or on the device that is named."""
    model = io.read_model(path)
    if isinstance(device, int):
        return OnnxRunner(model, path, literal=False, gpu=device)
    if device is None and CUDA in onnxruntime.get_available_providers():
        try:
            return OnnxRunner(model, path, literal=False, gpu=0)
        except UnavailableError:
            log.warning("ONNX Runtime's CUDA provider did not load, so '%s' runs on the CPU.", path)
    return OnnxRunner(model, path, literal=False)


def _open_session(model: ir.Model, path: Path | None, unfused: bool, gpu: int | None) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _SILENT
    if unfused:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers: list[Any] = [CPU]
    if gpu is not None and CUDA in onnxruntime.get_available_providers():
        providers.insert(0, (CUDA, {"device_id": gpu}))
    with tempfile.TemporaryDirectory("-trtsmith", ignore_cleanup_errors=True) as folder:
        if path is None and io.weight_bytes(model) > io.INLINE_LIMIT:
            io.write_model(model, path := Path(folder, "graph.onnx"))
        source = str(path) if path else io.serialise(model)
        try:
            return onnxruntime.InferenceSession(source, options, providers, enable_fallback=False)
        except Exception as error:
            raise InputError(
                f"ONNX Runtime {onnxruntime.__version__} cannot load the model: {_reason(error)} "
                "Export it again with standard operators, or upgrade onnxruntime."
            ) from error


def _reason(error: Exception) -> str:
    """ONNX Runtime's message, without its status code and C++ source location."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    text = re.sub(r"/onnxruntime_src/\S+ .*?\)(?: const)?(?: \[with .*?\])? ", "", text)
    return " ".join(text.split()).rstrip(".") + "."
