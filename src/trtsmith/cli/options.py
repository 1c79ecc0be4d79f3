"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from trtsmith.errors import InputError


def option(*names: str, value: str | None = None, help: str) -> Any:
    return Option(*names, metavar=value, help=help, show_default=False)


SourceArgument = Annotated[Path, Argument(metavar="SOURCE", help="An ONNX model.")]
Shape = Annotated[
    list[str] | None,
    option(
        "--shape",
        value="NAME=AXES",
        help="Once for each input. An axis is N or MIN:OPT:MAX: images=1:8:32,3,640,640.",
    ),
]
Profile = Annotated[
    list[str] | None,
    option("--profile", value="'A=AXES;B=AXES'", help="A further set of ranges. May be repeated."),
]
Batch = Annotated[str | None, option(value="MIN:OPT:MAX", help="Axis 0 of every input.")]
Batches = Annotated[str | None, option(value="1,2,4", help="Batch sizes that matter to you.")]
MinShapes = Annotated[
    str | None, option("--minShapes", value="SHAPES", help="As for trtexec: images:1x3x640x640.")
]
OptShapes = Annotated[str | None, option("--optShapes", value="SHAPES", help="Likewise.")]
MaxShapes = Annotated[str | None, option("--maxShapes", value="SHAPES", help="Likewise.")]
Data = Annotated[
    Path | None,
    option(value="PATH", help="Real samples: an .npz keyed by input name, an .npy, or a folder."),
]
MaxSamples = Annotated[
    int | None, option(value="N", help="How many of the samples verify (default 64).")
]
Tolerance = Annotated[
    float | None, option(value="X", help="The largest relative L2 error allowed on any output.")
]
Metric = Annotated[
    list[str] | None,
    option(value="OUTPUT=top1|dice", help="Also report an output's agreement in these terms."),
]
KeepWide = Annotated[
    list[str] | None,
    option(value="NODE", help="Keep nodes in FP32, by name, pattern or operator. May be repeated."),
]
Calibrator = Annotated[
    str | None, option(value="METHOD", help="minmax, percentile or entropy (default: the best).")
]
Calibration = Annotated[Path | None, option(value="PATH", help="Use a saved calibration.")]
SaveCalibration = Annotated[Path | None, option(value="PATH", help="Save the calibration.")]
CalibrateOnNoise = Annotated[
    bool, option("--calibrate-on-noise", help="Allow int8 and fp8 with no data.")
]
Uint8Images = Annotated[
    list[str] | None,
    option("--uint8-image", value="NAME", help="Make this input take UINT8 NHWC pixels."),
]
Mean = Annotated[str | None, option(value="R,G,B", help="Subtracted from those pixels / 255.")]
Std = Annotated[str | None, option(value="R,G,B", help="What they are then divided by.")]
Fp16Io = Annotated[bool, option("--fp16-io", help="Make FP32 inputs and outputs FP16.")]
Device = Annotated[str | None, option(value="N|cpu", help="A GPU's index, or cpu for ONNX files.")]
Json = Annotated[bool, option("--json", help="Print one JSON document and nothing else.")]
Debug = Annotated[bool, option("--debug", help="Show TensorRT's log, and tracebacks.")]


def keywords(arguments: dict[str, Any]) -> dict[str, Any]:
    """A command's arguments as its function's. Those not given are left to the function."""
    from trtsmith.shapes import parse_assignments, parse_trtexec

    given = {name: value for name, value in arguments.items() if value not in (None, [], ())}
    del given["as_json"], given["debug"]
    profiles: list[dict[str, Any]] = []
    trtexec = [given.pop(f"{which}_shapes", None) for which in ("min", "opt", "max")]
    if any(trtexec) and "shape" in given:
        raise InputError("--shape and --optShapes say the same thing. Use only one of them.")
    if any(trtexec):
        profiles.append(parse_trtexec(*trtexec))
    if "shape" in given:
        profiles.append(parse_assignments(given.pop("shape")))
    for profile in given.pop("profile", ()):
        profiles.append(parse_assignments([part.strip() for part in profile.split(";") if part]))
    if profiles:
        given["shapes"] = profiles
    if "metric" in given:
        given["metrics"] = dict(text.rpartition("=")[::2] for text in given.pop("metric"))
    return given
