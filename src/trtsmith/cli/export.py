from pathlib import Path
from typing import Annotated

import trtsmith
from trtsmith.cli import options as o
from trtsmith.cli.outcome import perform


def export(
    source: o.SourceArgument,
    output: Annotated[Path, o.option("-o", "--output", value="X.onnx", help="The graph.")],
    precision: Annotated[
        str, o.option(value="NAME", help="fp32 (default), fp16, bf16, int8, int8-weights or fp8.")
    ] = "fp32",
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
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Write the verified ONNX graph. Needs no TensorRT."""
    given = dict(locals())
    perform(lambda: trtsmith.export(**o.keywords(given)), "show_export", as_json, debug)
