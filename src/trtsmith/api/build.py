"""`build` and `export`."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from trtsmith import pipeline
from trtsmith.compile.settings import Settings, parse_bytes
from trtsmith.core.files import PathLike
from trtsmith.stages.compiling import EXACT_BUDGET
from trtsmith.stages.inputs import CheckOptions
from trtsmith.stages.results import BuildResult, ExportResult
from trtsmith.stages.task import Request
from trtsmith.stages.tuning import TUNE_SECONDS
from trtsmith.tensorrt.plugins import plugin_files


class SharedOptions(CheckOptions, total=False):
    opset: int | None
    max_samples: int
    tolerance: float | None
    metrics: Mapping[str, str] | None
    keep_wide: str | Sequence[str]
    calibrator: str | None
    calibration: PathLike | None
    save_calibration: PathLike | None
    calibrate_on_noise: bool
    uint8_images: str | Sequence[str]
    fp16_io: bool


def build(
    source: Any,
    output: PathLike,
    *,
    precision: str = "fp16",
    save_onnx: PathLike | None = None,
    tune: bool = False,
    tune_seconds: float = TUNE_SECONDS,
    exact_budget: int | str = EXACT_BUDGET,
    workspace: int | str | None = None,
    optimization_level: int | None = None,
    targets: Sequence[str] = (),
    tensorrt: str | None = None,
    refit: bool = False,
    strip_weights: bool = False,
    report: PathLike | None = None,
    **options: Unpack[SharedOptions],
) -> BuildResult:
    """Build a TensorRT engine, verify it, and write it with its manifest.

    Nothing is written unless all succeeds. A result that misses its tolerance raises
    `ToleranceError`.

    Args:
        source: A model's file or folder, a factory such as "models.py:make_unet", or a live
            PyTorch, Paddle or Keras model, which is left unchanged.
        precision: fp32, fp16, bf16, int8, int8-weights, fp8 or auto.
        save_onnx: Where to write the exact graph that TensorRT was given.
        tune: Time equivalent engines on this GPU, for at most about `tune_seconds`.
        exact_budget: How much exact profiles may add to the plan, in bytes or like "64M".
        workspace: A limit on the builder's scratch memory, written likewise.
        optimization_level: TensorRT's, from 0 to 5.
        targets: On TensorRT-RTX, the GPUs to build for, such as ["sm86", "sm89"].
        tensorrt: "tensorrt" or "rtx", where both are installed.
        refit: Let TensorRT's refitter replace the engine's weights later.
        strip_weights: Keep the weights in `OUTPUT.onnx`, from which `load` restores them.
        report: Where to write an HTML page.
        options: See `export`.
    """
    request = Request.parse({"precision": precision, **options})
    settings = Settings.parse(workspace, optimization_level, targets, tensorrt)
    return pipeline.make_engine(
        source,
        Path(output),
        request,
        dataclasses.replace(
            settings,
            plugins=plugin_files(request.plugins),
            refit=refit,
            strip_weights=strip_weights,
        ),
        parse_bytes(exact_budget),
        tune_seconds if tune else None,
        save_onnx,
        report,
    )


def export(
    source: Any, output: PathLike, *, precision: str = "fp32", **options: Unpack[SharedOptions]
) -> ExportResult:
    """Like `build`, but stop at the verified ONNX graph. It needs no TensorRT.

    Keyword Args:
        shapes: Each input's axes, like {"x": "1:8:32,3,224,224"}. A list gives several profiles.
        batch: The range of axis 0 of every input, like "1:8:32".
        batches: Further batch sizes that matter. Each is verified, and gets an exact profile.
        data: Real samples: a path, an array, a dict of arrays, or an iterable of those.
            Images and volumes are prepared by the keywords of `read_data`.
        weights: The checkpoint for a factory. "FILE:KEY" chooses among several sets in it.
        example_inputs: A call's arguments, as a tensor, a tuple or a dict of keywords. They give
            the names, types, nesting and constants, and the shapes that `shapes` does not.
        dtypes: By input name, a type such as "int64", where nothing else gives it.
        opset: The opset to export a framework's model at.
        python: Another interpreter, in which the framework and its exporter run.
        allow_pickle: Load a pickled model or checkpoint, which can run any code.
        values: By input name, values to freeze it at; or, for an input that is a shape, ranges
            such as "1,3,64:128:256,64:128:256".
        cut_at: Tensors of an ONNX file to end the graph at. They become its outputs.
        reference: Saved outputs for `data`, in the same forms, to use in place of the source's.
        plugins: TensorRT plugin libraries to load: shared objects or Python files.
        allow_random: Accept outputs that depend on random numbers, with their shapes checked.
        max_samples: How many of the samples verify. All others calibrate.
        tolerance: The largest relative L2 error allowed on any output.
        metrics: By output name, "top1" or "dice", to report agreement in those terms too.
        keep_wide: Nodes that must stay FP32, by name, pattern or operator.
        calibrator: "minmax", "percentile" or "entropy". By default, the one that does best.
        calibration: A file written by `save_calibration`, to use in place of `data`.
        save_calibration: Where to write the calibration.
        calibrate_on_noise: Allow int8 and fp8 with no data.
        uint8_images: NCHW inputs that should take UINT8 NHWC pixels, and compute
            `(pixel / 255 - mean) / std` themselves. `shapes` and `data` are then in that form.
        fp16_io: Make FP32 inputs and outputs FP16.
    """
    return pipeline.make_graph(
        source, Path(output), Request.parse({"precision": precision, **options})
    )
