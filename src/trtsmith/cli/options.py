"""The options that several commands share, in groups for `taking`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from trtsmith.errors import InputError


def option(*names: str, value: str | None = None, help: str) -> Any:
    return Option(*names, metavar=value, help=help, show_default=False)


SourceArgument = Annotated[
    str,
    Argument(
        metavar="SOURCE",
        help="An ONNX, PyTorch, Paddle or TensorFlow model, or a factory such as models.py:make.",
    ),
]
Device = Annotated[str | None, option(value="N|cpu", help="A GPU's index, or cpu.")]
Text = str | None
Texts = list[str] | None
File = Path | None
Plugins = Annotated[
    list[Path] | None,
    option("--plugin", value="LIBRARY", help="A TensorRT plugin library to load."),
]


def ranges(
    shape: Annotated[
        Texts,
        option(
            "--shape",
            value="NAME=AXES",
            help="Once for each input. An axis is N or MIN:OPT:MAX: images=1:8:32,3,640,640.",
        ),
    ] = None,
    profile: Annotated[
        Texts, option(value="'A=AXES;B=AXES'", help="A further set of ranges. May be repeated.")
    ] = None,
    batch: Annotated[Text, option(value="MIN:OPT:MAX", help="Axis 0 of every input.")] = None,
    min_shapes: Annotated[
        Text, option("--minShapes", value="SHAPES", help="As for trtexec: images:1x3x640x640.")
    ] = None,
    opt_shapes: Annotated[Text, option("--optShapes", value="SHAPES", help="Likewise.")] = None,
    max_shapes: Annotated[Text, option("--maxShapes", value="SHAPES", help="Likewise.")] = None,
) -> None: ...


def preprocessing(
    fit: Annotated[
        Text, option(value="resize|crop|letterbox", help="How images get their size.")
    ] = None,
    bgr: Annotated[bool, option("--bgr", help="Put blue first in images.")] = False,
    mean: Annotated[Text, option(value="R,G,B", help="Subtracted from pixels / 255.")] = None,
    std: Annotated[Text, option(value="R,G,B", help="What they are then divided by.")] = None,
    modalities: Annotated[
        Text, option(value="flair,t1", help="A case's NIfTI files, as channels.")
    ] = None,
    clip: Annotated[
        Text, option(value="1,99", help="Clip each volume to these percentiles.")
    ] = None,
    standardise: Annotated[
        bool, option("--standardise", help="Standardise each volume's non-zero voxels.")
    ] = False,
    background: Annotated[
        float | None, option(value="X", help="The value for voxels of zero.")
    ] = None,
) -> None: ...


def inputs(
    batches: Annotated[Text, option(value="1,2,4", help="Batch sizes that matter to you.")] = None,
    data: Annotated[
        File,
        option(value="PATH", help="Real samples: an .npz, .npy, image or NIfTI file, or a folder."),
    ] = None,
    weights: Annotated[Text, option(value="FILE[:KEY]", help="The weights for a factory.")] = None,
    dtype: Annotated[
        Texts, option(value="NAME=TYPE", help="An input's type, if nothing else gives it.")
    ] = None,
    python: Annotated[
        Text, option(value="PATH", help="Another interpreter, which has the framework.")
    ] = None,
    values: Annotated[
        Texts,
        option(
            value="NAME=VALUES", help="Freeze an input, or give a shape input's ranges: 3,8:16:32."
        ),
    ] = None,
    plugins: Plugins = None,
    allow_pickle: Annotated[
        bool, option("--allow-pickle", help="Load a pickled model. It can run any code.")
    ] = False,
) -> None: ...


def judging(
    cut_at: Annotated[
        Texts, option(value="TENSOR", help="End the graph here. May be repeated.")
    ] = None,
    reference: Annotated[
        File, option(value="PATH", help="Saved outputs for --data, in place of the source's.")
    ] = None,
    allow_random: Annotated[
        bool, option("--allow-random", help="Check only the shapes of random outputs.")
    ] = False,
    max_samples: Annotated[
        int | None, option(value="N", help="How many of the samples verify (default 64).")
    ] = None,
    tolerance: Annotated[
        float | None, option(value="X", help="The largest relative L2 error allowed on any output.")
    ] = None,
    metric: Annotated[
        Texts,
        option(value="OUTPUT=top1|dice", help="Also report an output's agreement in these terms."),
    ] = None,
) -> None: ...


def converting(
    opset: Annotated[int | None, option(value="N", help="The opset to export a model at.")] = None,
    keep_wide: Annotated[
        Texts, option(value="NODE", help="Keep nodes in FP32, by name, pattern or operator.")
    ] = None,
    calibrator: Annotated[
        Text, option(value="METHOD", help="minmax, percentile or entropy (default: the best).")
    ] = None,
    calibration: Annotated[File, option(value="PATH", help="Use a saved calibration.")] = None,
    save_calibration: Annotated[File, option(value="PATH", help="Save the calibration.")] = None,
    calibrate_on_noise: Annotated[
        bool, option("--calibrate-on-noise", help="Allow int8 and fp8 with no data.")
    ] = False,
    uint8_images: Annotated[
        Texts, option("--uint8-image", value="NAME", help="Make this input take UINT8 NHWC pixels.")
    ] = None,
    fp16_io: Annotated[
        bool, option("--fp16-io", help="Make FP32 inputs and outputs FP16.")
    ] = False,
) -> None: ...


def reporting(
    report: Annotated[
        File, option(value="X.html", help="Also write a self-contained page.")
    ] = None,
) -> None: ...


def printing(
    as_json: Annotated[
        bool, option("--json", help="Print one JSON document and nothing else.")
    ] = False,
    debug: Annotated[bool, option("--debug", help="Show TensorRT's log, and tracebacks.")] = False,
) -> None: ...


def keywords(arguments: dict[str, Any]) -> dict[str, Any]:
    """A command's arguments as its function's. Those not given are left to the function."""
    from trtsmith.core.shapes import parse_assignments, parse_trtexec

    given = {name: value for name, value in arguments.items() if value not in (None, [], ())}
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
    for name, keyword in (("metric", "metrics"), ("dtype", "dtypes"), ("values", "values")):
        if name in given:
            given[keyword] = dict(text.rpartition("=")[::2] for text in given.pop(name))
    return given
