"""All that each command takes, beside its leading arguments."""

import math
from dataclasses import dataclass, replace
from typing import Any

from trtsmith.core.files import PathLike
from trtsmith.errors import InputError
from trtsmith.formats.options import kinds as k
from trtsmith.formats.options.criteria import EVERY_OUTPUT, Criteria
from trtsmith.formats.options.groups import (
    BuilderOptions,
    BundleOptions,
    Generating,
    Judging,
    ModelOptions,
    Plugins,
    Preprocessing,
    Ranges,
    Reporting,
    Sizes,
    Splitting,
    StepOptions,
    Texts,
)
from trtsmith.formats.options.options import Options, option
from trtsmith.formats.options.precisions import CALIBRATED, CALIBRATORS, QUANTISED, TOLERANCES

_PRECISION = k.choice(TOLERANCES, "is not a precision")
_FOR_CONVERTING = ("opset", "cut_at", "reference", "allow_random")


@dataclass(frozen=True, kw_only=True)
class ExportSpec(BundleOptions, StepOptions, Judging):
    heading = "Precision"
    precision: str = option(
        _PRECISION, "The type for mixed precision or quantization. Only build takes auto.", "fp32"
    )
    keep_wide: tuple[str, ...] = option(
        k.names("NODE"), "Keep nodes in FP32, by name, pattern or operator.", ()
    )
    search_trials: int = option(k.COUNT, "How many graphs the precision search may try.", 300)
    search_seconds: float = option(k.TIME_LIMIT, "The deadline of that search.", 600)
    calibrator: str | None = option(
        k.choice(CALIBRATORS, "is not a calibrator"), "By default, the one that does best."
    )
    calibration: PathLike | None = option(k.PATH, "Use a saved calibration.")
    save_calibration: PathLike | None = option(k.OUTPUT, "Save the calibration.", recorded=False)
    calibrate_on_noise: bool = option(k.SWITCH, "Allow int8 and fp8 with no data.", False)
    uint8_images: tuple[str, ...] = option(
        k.names("NAME"),
        "Make this NCHW input take UINT8 NHWC pixels, and apply the mean and deviation itself.",
        (),
        flag="--uint8-image",
    )
    fp16_io: bool = option(k.SWITCH, "Make FP32 inputs and outputs FP16.", False)
    cache: bool = option(
        k.SWITCH, "Keep and reuse exports, calibrations and searches.", True, recorded=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.search_trials < 0:
            raise InputError("--search-trials is a count. Give 0 or more.")
        if self.fp16_io and self.precision not in ("fp16", *QUANTISED):
            raise InputError("--fp16-io needs a precision that computes in FP16. Use fp16 or int8.")
        if self.uint8_images and (self.frames or self.decode):
            raise InputError("--uint8-image does not go with --frames or --decode. Use --frames.")
        if self.fp16_io and self.decode:
            raise InputError("Decoded outputs need all of their digits. Drop --fp16-io.")
        if self.reference is not None and (self.frames or self.decode):
            raise InputError("--frames and --decode need a source that runs. Drop --reference.")
        asked = self.calibration or self.save_calibration or self.calibrate_on_noise
        if (asked or self.calibrator) and self.precision not in (*CALIBRATED, "auto"):
            raise InputError(
                f"{self.precision} needs no calibration. "
                "Drop those options, or use --precision int8, fp8 or auto."
            )
        if (asked or self.precision in CALIBRATED) and not self.calibrates:
            raise InputError(
                f"{self.precision} needs real samples: ranges taken from noise can be far "
                "off. Give --data or --calibration, use int8-weights, which needs no data, "
                "or insist with --calibrate-on-noise."
            )

    @property
    def calibrates(self) -> bool:
        able = self.data is not None or self.calibration or self.calibrate_on_noise
        return bool(able) and self.precision in (*CALIBRATED, "auto")

    @property
    def criteria(self) -> Criteria:
        return replace(super().criteria, precision=self.precision)

    @property
    def counts_answers(self) -> bool:
        return bool(self.metrics) or self.calibrates

    @property
    def allowed_error(self) -> float:
        """The tolerance of the outputs that have none of their own."""
        return (self.tolerance or {}).get(EVERY_OUTPUT, TOLERANCES[self.precision])

    @property
    def for_files(self) -> Preprocessing:
        """The preprocessing of files. A graph that takes pixels scales them itself.

        With --frames or --decode, the steps decide it once the model is open.
        """
        how = self.part(Preprocessing)
        if self.frames or self.decode:
            return how.without_images()
        return replace(how, mean=None, std=None, pixel_scale=None) if self.uint8_images else how


@dataclass(frozen=True, kw_only=True)
class GraphSpec(ExportSpec):
    for_tensorrt: str | None = option(k.VERSION, "Aim at this TensorRT's trtexec, such as 8.6.")


@dataclass(frozen=True, kw_only=True)
class BuildSpec(Reporting, BuilderOptions, ExportSpec):
    heading = "The engine and its files"
    precision: str = option(
        _PRECISION,
        "The type for mixed precision or quantization, or auto to time them all.",
        "fp16",
    )
    save_onnx: PathLike | None = option(
        k.OUTPUT, "Also write the graph that the engine was built from.", recorded=False
    )
    recipe: PathLike | None = option(
        k.PATH, "Build the graph of this X.engine.json again, with its options and no search."
    )
    tune: bool = option(k.SWITCH, "Time equivalent engines, and keep the fastest.", False)
    tune_seconds: float = option(k.TIME_LIMIT, "The time that tuning may take.", 300)
    layer_seconds: float | None = option(
        k.TIME_LIMIT, "On a GPU, tune the slowest layers for so long. With 0, nothing is timed."
    )
    fp32_sums: bool = option(
        k.SWITCH, "Sum the layers' matrix products in FP32 from the start, not after a miss.", False
    )
    exact_budget: int | None = option(
        k.SIZE, "What exact profiles may add: by default from 8M to 1G, as the weights grow."
    )
    bound: int | None = option(k.COUNT, "The room for a size that depends on the data.")
    device: int | None = option(k.COUNT, "The index of the GPU to build on.")
    jobs: int | None = option(
        k.COUNT,
        "Plan for no more cores than this. By default, all that it may use.",
        recorded=False,
    )
    timing_cache: PathLike | None = option(
        k.PATH, "Read and update TensorRT's timings in this file.", recorded=False
    )
    configure: Any = option(k.HOOK, "A function that gets TensorRT's IBuilderConfig, to change it.")
    store_samples: str = option(
        k.choice(("data", "noise", "none"), "is nothing to store"),
        "What `verify` may use with no source, in X.engine.samples.",
        "noise",
    )
    record_paths: bool = option(
        k.SWITCH, "Keep the paths of your files, and the notes, in the manifest.", False
    )
    ultralytics_header: bool = option(
        k.SWITCH, "Put the model's metadata ahead of the plan, for Ultralytics' loader.", False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bound is not None and self.bound < 1:
            raise InputError("With --bound below 1, no result would fit. Give 1 or more.")
        if self.jobs is not None and self.jobs < 1:
            raise InputError("With --jobs below 1, nothing would be built. Give 1 or more.")


@dataclass(frozen=True, kw_only=True)
class VerifySpec(Reporting, Judging):
    unused = ("opset",)
    locate: bool = option(k.SWITCH, "On a miss, find the first node that diverges.", True)


@dataclass(frozen=True, kw_only=True)
class MakeSpec(Options):
    only: tuple[str, ...] = option(k.names("NAME"), "Make just this model.", ())
    force: bool = option(k.SWITCH, "Build even what is up to date.", False)


@dataclass(frozen=True, kw_only=True)
class DoctorSpec(Options):
    self_test: PathLike | None = option(
        k.OUTPUT, "Also build, run and time several small models, and write this HTML page."
    )


@dataclass(frozen=True, kw_only=True)
class Device(Options):
    device: int | str | None = option(k.DEVICE, "A GPU's index, or cpu for all but engines.")


@dataclass(frozen=True, kw_only=True)
class AccelerateSpec(Options):
    device: int | str | None = option(
        k.DEVICE, "A GPU's index, by default that of the weights; or cpu, to rehearse."
    )
    precision: str = option(
        k.choice(("fp16", "bf16", "fp32"), "is no precision for parts"),
        "What each part is tried in first.",
        "fp16",
    )
    tolerance: float | None = option(
        k.NUMBER, "The largest relative L2 error of each part, and of the run's result."
    )
    metric: Any = option(
        k.HOOK, "Judges the run's result: `f(result, reference)` must give 0.99 or more, up to 1."
    )
    max_parts: int = option(k.COUNT, "The most modules that get engines.", 32)
    cache: bool = option(k.SWITCH, "Keep and reuse engines, and the failures of builds.", True)
    jobs: int | None = option(k.COUNT, "Let all builds together plan for no more cores than this.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tolerance is not None and not 0 < self.tolerance < math.inf:
            raise InputError("The tolerance is a relative error. Give one above 0, such as 0.01.")
        if self.max_parts < 1 or (self.jobs is not None and self.jobs < 1):
            raise InputError("With max_parts or jobs below 1, nothing is built. Give 1 or more.")


@dataclass(frozen=True, kw_only=True)
class BenchSpec(Reporting, Device, ModelOptions):
    unused = (*_FOR_CONVERTING, "operators")
    seconds: float = option(k.NUMBER, "How long to time each row, after warming up.", 1.0)
    layers: bool = option(k.SWITCH, "Also time each layer of each engine.", False)


@dataclass(frozen=True, kw_only=True)
class InspectSpec(Reporting, ModelOptions):
    unused = (
        *_FOR_CONVERTING,
        *(each.name for each in Preprocessing.declared()),
        "columns",
        "prompt",
    )
    nodes: bool = option(k.SWITCH, "List every node, or every layer of an engine.", False)
    weight_values: bool = option(k.SWITCH, "List every weight's first values and range.", False)
    source: Any = option(k.Kind("MODEL", files="read"), "What an engine was built from.")
    experiments: bool = option(k.SWITCH, "Measure remedies by building the engine again.", False)


@dataclass(frozen=True, kw_only=True)
class PredictSpec(Generating, Splitting, Texts, Preprocessing):
    skip_damaged: bool = option(k.SWITCH, "Name a bad file or line, and go on.", False)
    truncate: bool = option(k.SWITCH, "Cut a text or audio that is too long for the model.", False)
    allow_nan: bool = option(k.SWITCH, "Keep results that hold NaN or infinity.", False)


@dataclass(frozen=True, kw_only=True)
class StreamSpec(PredictSpec, Sizes, Device, Plugins):
    decoder: str = option(
        k.choice(("auto", "cpu", "gpu"), "is no decoder"),
        "What decodes JPEGs and videos. Videos go to the GPU only with gpu, as it misses damage.",
        "auto",
    )
    drop_frames: bool = option(k.SWITCH, "Of each camera, take only the newest frame.", False)


@dataclass(frozen=True, kw_only=True)
class ServeSpec(StreamSpec):
    heading = "The server"
    unused = ("skip_damaged", "decoder", "drop_frames")
    host: str = option(k.TEXT, "The address to listen at.", "127.0.0.1")
    port: int = option(k.COUNT, "The port, or 0 for a free one.", 8000)
    max_request: int = option(k.SIZE, "The largest body of a request.", "32M")
    max_queue: int = option(k.COUNT, "How many requests may wait or run. More get status 503.", 128)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.host or min(self.max_queue, self.max_request) < 1:
            raise InputError("Give --host an address, and --max-queue and --max-request 1 or more.")


@dataclass(frozen=True, kw_only=True)
class LoadSpec(Sizes, Device, Plugins):
    cuda_graphs: int = option(k.COUNT, "How many input shapes keep a CUDA graph.", 0)


@dataclass(frozen=True, kw_only=True)
class RunSpec(StreamSpec):
    unused = ("drop_frames",)
    draw: PathLike | None = option(
        k.OUTPUT, "Also draw the answers on the images or videos: a folder, or one file's name."
    )


@dataclass(frozen=True, kw_only=True)
class PackageSpec(Ranges):
    name: str | None = option(k.TEXT, "The model's name there. By default, the file's.")
    answers: bool = option(k.SWITCH, "Take texts or files' bytes, and give answers as JSON.", False)
    instances: int = option(k.COUNT, "How many copies run at once, on each GPU.", 1)
    queue_microseconds: int = option(k.COUNT, "How long a request may wait for a batch.", 100)
    gpu: bool = option(k.SWITCH, "Serve an ONNX file on ONNX Runtime's CUDA provider.", False)
