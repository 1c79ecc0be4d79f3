from pathlib import Path
from typing import Annotated

import trtsmith
from trtsmith.cli import options as o
from trtsmith.cli.outcome import perform


def build(
    source: o.SourceArgument,
    output: Annotated[Path, o.option("-o", "--output", value="X.engine", help="The engine.")],
    precision: Annotated[
        str,
        o.option(value="NAME", help="fp32, fp16 (default), bf16, int8, int8-weights, fp8 or auto."),
    ] = "fp16",
    shape: o.Shape = None,
    profile: o.Profile = None,
    batch: o.Batch = None,
    batches: o.Batches = None,
    min_shapes: o.MinShapes = None,
    opt_shapes: o.OptShapes = None,
    max_shapes: o.MaxShapes = None,
    data: o.Data = None,
    max_samples: o.MaxSamples = None,
    tolerance: o.Tolerance = None,
    metric: o.Metric = None,
    keep_wide: o.KeepWide = None,
    calibrator: o.Calibrator = None,
    calibration: o.Calibration = None,
    save_calibration: o.SaveCalibration = None,
    calibrate_on_noise: o.CalibrateOnNoise = False,
    uint8_images: o.Uint8Images = None,
    mean: o.Mean = None,
    std: o.Std = None,
    fp16_io: o.Fp16Io = False,
    save_onnx: Annotated[
        Path | None, o.option(value="PATH", help="Also write the graph that TensorRT was given.")
    ] = None,
    tune: Annotated[
        bool, o.option("--tune", help="Time equivalent engines and keep the fastest.")
    ] = False,
    tune_seconds: Annotated[
        float | None, o.option(value="S", help="The time that --tune may take (default 300).")
    ] = None,
    exact_budget: Annotated[
        str | None, o.option(value="SIZE", help="What exact profiles may add (default 64M).")
    ] = None,
    workspace: Annotated[
        str | None, o.option(value="SIZE", help="A limit on scratch memory, such as 2G.")
    ] = None,
    optimization_level: Annotated[
        int | None, o.option(value="0-5", help="TensorRT's optimisation level.")
    ] = None,
    targets: Annotated[
        list[str] | None,
        o.option("--target", value="smNN", help="On RTX, a GPU to build for, or portable."),
    ] = None,
    tensorrt: Annotated[
        str | None, o.option(value="tensorrt|rtx", help="The flavour, where both are installed.")
    ] = None,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Build a TensorRT engine, and verify it against its source."""
    given = dict(locals())
    perform(lambda: trtsmith.build(**o.keywords(given)), "show_build", as_json, debug)
