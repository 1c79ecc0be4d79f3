"""The options that several commands share. An option's line here is its whole declaration."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from trtsmith.core.files import PathLike
from trtsmith.core.shapes import LARGEST_SIZE, Profile, Range
from trtsmith.errors import InputError
from trtsmith.formats.options import kinds as k
from trtsmith.formats.options.criteria import METRICS, TOLERANCES, Criteria, Metric, SampleLimit
from trtsmith.formats.options.named_sizes import NamedSize
from trtsmith.formats.options.options import Options, option
from trtsmith.formats.processor import USUAL_OVERLAP, Processor

FOR_IMAGES = (
    "fit", "resample", "short_side", "floor_crop", "top_left", "multiple", "bgr", "mean", "std",
    "pixel_scale",
)  # fmt: skip
# The names of the tasks that decode.
Decoded = Literal["boxes", "poses", "oriented-boxes", "instances", "classes", "mask", "text"]
WITH_BOXES = get_args(Decoded)[:4]
BOX_LAYOUTS = ("yolov5", "yolov8", "yolox", "end-to-end", "detr", "rt-detr", "rf-detr")
_FOR_BOXES = ("box_layout", "min_score", "iou", "max_boxes", "max_candidates")
_USUAL_SAMPLES, _ENOUGH_FOR_99 = 64, 299  # So many that agree show 95% and 99%.
_MOST_BOXES, _HOTTEST = 3840, 100
_LEAST_IN_PIXELS = 16  # No deviation of real pictures is smaller, on the scale of 0 to 255.


@dataclass(frozen=True, kw_only=True)
class Ranges(Options):
    heading = "Sizes of the inputs"
    shapes: tuple[Profile, ...] | None = option(
        k.SHAPES, "An input's axes, each N or MIN:OPT:MAX: 1:8:32,3,640,640.", flag="--shape"
    )
    batch: Range | None = option(k.RANGE, "Axis 0 of every input, such as 1:8:32.")


@dataclass(frozen=True, kw_only=True)
class Sizes(Options):
    heading = Ranges.heading
    sizes: tuple[NamedSize, ...] = option(
        k.NAMED_SIZES,
        "Shapes that you will use, such as ids=1/8,32..512+32. Engines compile them ahead.",
        (),
        flag="--size",
    )


@dataclass(frozen=True, kw_only=True)
class Preprocessing(Options):
    """How images and volumes become inputs. The manifest keeps it, so `run` can repeat it."""

    heading = "Preparing images and volumes"
    fit: str | None = option(
        k.choice(("resize", "crop", "letterbox", "aspect"), "is no way to fit an image"),
        "How an image gets the model's size (default resize).",
    )
    resample: str | None = option(
        k.choice(("bilinear", "bicubic", "opencv"), "is no way to resample an image"),
        "Pillow's antialiased filters, or OpenCV's linear one, as in letterbox and aspect.",
    )
    short_side: int | None = option(k.COUNT, "For crop and aspect: scale the shorter side to this.")
    floor_crop: bool = option(k.SWITCH, "Round a crop's margin down, as transformers does.", False)
    top_left: bool = option(
        k.SWITCH, "Put a letterboxed picture in the corner, as YOLOX does.", False
    )
    multiple: int | None = option(k.COUNT, "Round an image's dynamic sizes to a multiple of this.")
    bgr: bool = option(k.SWITCH, "Put blue first in images.", False)
    mean: tuple[float, ...] | None = option(k.NUMBERS, "By channel, from 0 to 1 or in pixels.")
    std: tuple[float, ...] | None = option(k.NUMBERS, "By channel, what it is then divided by.")
    pixel_scale: int | None = option(
        k.choice((1, 255, 65535), "is no scale of pixels"),
        "The value of white for the mean and the deviation. By default, their size tells.",
    )
    modalities: tuple[str, ...] | None = option(
        k.ENDINGS, "The endings of a case's NIfTI files, in the order of the channels."
    )
    clip: tuple[float, ...] | None = option(k.NUMBERS, "Two percentiles to clip each volume to.")
    standardise: bool = option(k.SWITCH, "Standardise each volume's non-zero voxels.", False)
    background: float | None = option(k.NUMBER, "The value for voxels that were zero.")
    window: tuple[float, ...] | None = option(
        k.NUMBERS, "Two values, as of a CT window, that become 0 and 1. The rest is clipped."
    )
    overlap: float | None = option(
        k.NUMBER,
        "The share that neighbouring windows over a volume or a text have in common (0.25).",
    )
    blend: str | None = option(
        k.choice(("gaussian", "constant"), "is no way to blend windows"),
        "How much a voxel counts, by its place in a window (default gaussian).",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(size is not None and size < 1 for size in (self.short_side, self.multiple)):
            raise InputError("--short-side and --multiple count pixels. Give 1 or more.")
        if self.short_side and self.fit not in ("crop", "aspect"):
            raise InputError("--short-side goes with --fit crop or --fit aspect. Add one of them.")
        if 0 in (self.std or ()):
            raise InputError("--std cannot be zero. Give each channel's deviation.")
        if self.clip and not (len(self.clip) == 2 and 0 <= self.clip[0] < self.clip[1] <= 100):
            raise InputError("--clip takes two rising percentiles. Write it like 1,99.")
        if self.window and not (len(self.window) == 2 and self.window[0] < self.window[1]):
            raise InputError("--window takes two rising values. Write it like --window=-175,250.")
        if self.window and self.clip:
            raise InputError("--window and --clip both limit the values. Drop one.")
        if not 0 <= self.overlapping < 1:
            raise InputError("--overlap is a share of a window. Give it from 0 to under 1.")

    @property
    def overlapping(self) -> float:
        return USUAL_OVERLAP if self.overlap is None else self.overlap

    @property
    def resampling(self) -> str:
        return self.resample or ("opencv" if self.fit in ("letterbox", "aspect") else "bilinear")

    def without_images(self) -> "Preprocessing":
        return replace(self.part(Preprocessing), **dict.fromkeys(FOR_IMAGES))  # type: ignore[arg-type]

    @property
    def scale_is_ambiguous(self) -> bool:
        """Whether a deviation with no mean suits pixels from 0 to 1 as well as those to 255."""
        return not any(self.mean or ()) and 1 < max(self.std or (1,)) <= _LEAST_IN_PIXELS

    @property
    def white(self) -> int:
        """The value of white on the scale that the mean and the deviation are given in.

        An unclear scale is refused only here, so that a manifest that holds one still opens.
        """
        if self.pixel_scale:
            return self.pixel_scale
        if self.scale_is_ambiguous:
            raise InputError(
                "That --std may divide pixels from 0 to 1, or from 0 to 255. Say which, with "
                "--pixel-scale 1 or --pixel-scale 255."
            )
        mean, std = max(map(abs, self.mean or (0,))), max(self.std or (1,))
        if (mean > 1 and 0 < std < 1) or (0 < mean < 1 and std > _LEAST_IN_PIXELS):
            raise InputError("--mean and --std differ in scale. Give both from 0 to 1, or to 255.")
        return 1 if (mean or std) <= 1 else 255 if max(mean, std) <= 256 else 65535

    @property
    def notes(self) -> tuple[str, ...]:
        scale = f"--mean and --std are taken to be for pixels from 0 to {self.white}."
        return (scale,) if (self.mean or self.std) and not self.pixel_scale else ()

    def over(self, recorded: "Preprocessing | None") -> "Preprocessing":
        """Return what was recorded, but for what is given here."""
        given = self.part(Preprocessing).given()
        stale: dict[str, Any] = (
            {"short_side": None} if given.get("fit") in ("resize", "letterbox") else {}
        )
        if given.keys() & {"mean", "std"}:
            stale["pixel_scale"] = None
        return replace(recorded or Preprocessing(), **stale | given)


@dataclass(frozen=True, kw_only=True)
class Texts(Options):
    heading = "Reading text"
    columns: tuple[str, ...] = option(
        k.COLUMNS, "The column of a table that holds the text, or the two of a pair.", ()
    )
    prompt: str | None = option(k.TEXT, "Which of the model's prompts goes ahead of each text.")


@dataclass(frozen=True, kw_only=True)
class TokenLimit(Options):
    heading = "Bundles that generate"
    max_tokens: int | None = option(k.COUNT, "The most tokens that a bundle generates.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_tokens is not None and self.max_tokens < 1:
            raise InputError("With --max-tokens below 1, nothing is written. Give 1 or more.")


@dataclass(frozen=True, kw_only=True)
class BundleOptions(TokenLimit):
    heading = TokenLimit.heading
    max_input_tokens: int | None = option(k.COUNT, "The longest text that a bundle reads (256).")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_input_tokens is not None and self.max_input_tokens < 1:
            raise InputError("With --max-input-tokens below 1, nothing is read. Give 1 or more.")


@dataclass(frozen=True, kw_only=True)
class Generating(TokenLimit):
    heading = TokenLimit.heading
    language: str | None = option(k.TEXT, "What is spoken, such as de. By default it is detected.")
    task: str | None = option(
        k.choice(("transcribe", "translate"), "is no task"), "Whether speech becomes English."
    )
    timestamps: bool = option(k.SWITCH, "Give a transcript's segments, with their times.", False)
    chunked: bool = option(
        k.SWITCH, "Cut a long recording at pauses, and transcribe the pieces side by side.", False
    )
    chat: bool = option(k.SWITCH, "Put a text into the model's chat template.", True)
    temperature: float | None = option(k.NUMBER, "Sample the tokens. With 0, take the likeliest.")
    top_k: int | None = option(k.COUNT, "Sample among so many of the likeliest tokens, up to 64.")
    top_p: float | None = option(k.NUMBER, "Sample among the fewest that have this share.")
    seed: int | None = option(k.COUNT, "Make the sampling repeatable.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= (self.temperature or 0) <= _HOTTEST:
            raise InputError(f"--temperature must be from 0 to {_HOTTEST}. Give one such as 0.7.")
        if not self.temperature and {self.top_k, self.top_p, self.seed} != {None}:
            raise InputError("--top-k, --top-p and --seed are for sampling. Add --temperature.")
        if self.top_k is not None and self.top_k < 1:
            raise InputError("With --top-k below 1, no token is left. Give 1 or more.")
        if not 0 <= (self.seed or 0) < LARGEST_SIZE:
            raise InputError(f"--seed must be from 0 to {LARGEST_SIZE - 1}. Give another.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise InputError("--top-p is a share. Give one above 0, and up to 1.")


def refuse_without_bundle(spec: Options, group: type[Options]) -> None:
    """Refuse the options of a bundle that generates, for any other model."""
    given = spec.given()
    if flags := [each.flag for each in group.declared() if each.name in given]:
        raise InputError(
            f"{flags[0]} is for a bundle that generates. Leave it out, or build such a model with "
            "-o NAME.bundle."
        )


@dataclass(frozen=True, kw_only=True)
class StepOptions(Options):
    """What the graph does before and after the model."""

    heading = "Frames in, answers out"
    frames: tuple[Range, ...] | None = option(
        k.SIDES, "Take UINT8 NHWC frames of this size, and fit and scale them in the graph."
    )
    decode: str | None = option(
        k.choice(get_args(Decoded), "is nothing to decode"),
        "Give these in place of the model's own outputs.",
    )
    decode_outputs: tuple[str, ...] = option(
        k.names("NAME"), "Decode this output, where several would suit.", (), flag="--decode-output"
    )
    activation: str | None = option(
        k.choice(("none", "softmax", "sigmoid"), "is no activation"),
        "What makes probabilities of the scores, for classes, text or a mask of one channel.",
    )
    labels: PathLike | tuple[str, ...] | None = option(
        k.LABELS, "Class names or characters, one a line, in place of the metadata's."
    )
    box_layout: str | None = option(
        k.choice(BOX_LAYOUTS, "is no layout of boxes"), "How the model gives its boxes."
    )
    min_score: float | None = option(k.NUMBER, "Keep the boxes that score above this (0.25).")
    iou: float | None = option(k.NUMBER, "Drop a box that overlaps a better one by more (0.7).")
    max_boxes: int | None = option(k.COUNT, "The most boxes in a frame (300, or 100 instances).")
    max_candidates: int | None = option(
        k.COUNT, "Suppress faster, with room for so many candidates. A frame with more is an error."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for each in StepOptions.declared():
            given = each.name in _FOR_BOXES and getattr(self, each.name) is not None
            if given and self.decode not in WITH_BOXES:
                raise InputError(f"{each.flag} goes with --decode boxes. Add that.")
        if self.activation and self.decode in (None, *WITH_BOXES):
            raise InputError("--activation goes with --decode classes, text or mask. Leave it out.")
        if self.decode_outputs and not self.decode:
            raise InputError("--decode-output goes with --decode. Add that.")
        if not all(0 <= (share or 0) <= 1 for share in (self.min_score, self.iou)):
            raise InputError("--min-score and --iou are shares. Give each from 0 to 1.")
        for flag, most in (
            ("--max-boxes", self.max_boxes),
            ("--max-candidates", self.max_candidates),
        ):
            if most is not None and not 1 <= most <= _MOST_BOXES:
                raise InputError(f"{flag} must be from 1 to {_MOST_BOXES}, TensorRT's limit.")


@dataclass(frozen=True, kw_only=True)
class Plugins(Options):
    heading = "TensorRT"
    plugins: tuple[Path, ...] = option(
        k.PLUGINS, "A TensorRT plugin to load: a shared object or a .py file.", (), flag="--plugin"
    )


@dataclass(frozen=True, kw_only=True)
class Splitting(Options):
    independent: bool | None = option(k.SWITCH, "Vouch that a long batch may be run in pieces.")


@dataclass(frozen=True)
class Pretrained:
    """What resolving a hub's name or a saved folder has found."""

    name: str  # With the commit, if it is the hub's.
    revision: str | None = None
    processor: Processor | None = None
    notes: tuple[str, ...] = ()
    consulted: Any = None  # What its library makes of some samples, for a build to be held to.


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Plugins, Texts, Preprocessing, Ranges):
    """Which model is meant, and what it is fed."""

    heading = "The model and its data"
    batches: tuple[int, ...] = option(k.BATCHES, "Further batch sizes that matter to you.", ())
    data: Any = option(k.DATA, "Real samples: arrays, images, video, NIfTI, text or audio.")
    weights: PathLike | None = option(k.PATH, "A factory's checkpoint. FILE:KEY picks one set.")
    example_inputs: Any = option(
        k.PYTHON_ONLY,
        "A call's arguments, as a tensor, a tuple or a dict of keywords. They give the names, "
        "types, nesting and constants, and the shapes that `shapes` does not.",
    )
    dtypes: Mapping[str, str] | None = option(
        k.pairs("NAME=TYPE"), "An input's type, where nothing else gives it.", flag="--dtype"
    )
    leave_out: tuple[str, ...] = option(
        k.names("NAME"), "Do not make this optional mask of a PyTorch model an input.", ()
    )
    past_tokens: int | None = option(
        k.COUNT, "The most tokens in a language model's key-value cache, or 0 for no cache."
    )
    opset: int | None = option(
        k.choice(range(7, 100), "is no opset"), "The opset to export a framework's model at."
    )
    python: str | None = option(k.PROGRAM, "Another interpreter, which has the framework.")
    allow_pickle: bool = option(k.SWITCH, "Load a pickled model. It can run any code.", False)
    trust_remote_code: bool = option(k.SWITCH, "Run a hub model's own Python code.", False)
    component: str | None = option(
        k.choice(("encoder", "decoder", "image", "text"), "is no component"),
        "Which half to build of a hub model that has two, such as a VAE or CLIP.",
    )
    values: Mapping[str, Any] | None = option(
        k.pairs("NAME=VALUES"), "Freeze an input, or give a shape input's ranges: 3,8:16:32."
    )
    cut_at: tuple[str, ...] = option(k.names("TENSOR"), "End an ONNX graph at this tensor.", ())
    operators: Mapping[str, Any] | None = option(
        k.FUNCTIONS,
        "An equivalent of your own operator: FILE.py:NAME or FILE.onnx.",
        flag="--operator",
    )
    reference: Any = option(k.DATA, "Saved outputs for the data, in place of the source's.")
    allow_random: bool = option(k.SWITCH, "Check only the shapes of random outputs.", False)
    pretrained: Pretrained | None = None  # No option: `hub.opening.resolve` fills it in.

    @property
    def processor(self) -> Processor | None:
        return self.pretrained.processor if self.pretrained else None


ModelSpec = TypeVar("ModelSpec", bound=ModelOptions)


@dataclass(frozen=True, kw_only=True)
class Judging(Sizes, ModelOptions):
    heading = "What counts as right"
    max_samples: int | None = option(
        k.COUNT, "How many of the samples verify: 64, or up to 299 where answers are counted."
    )
    tolerance: Mapping[str, float] | None = option(
        TOLERANCES, "The largest relative L2 error of any sample, or in one output."
    )
    metrics: Mapping[str, Metric] | None = option(
        METRICS, "Judge an output by top1, dice, boxes or text.", flag="--metric"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_samples is not None and self.max_samples < 1:
            raise InputError("With --max-samples below 1, nothing is verified. Give 1 or more.")

    @property
    def counts_answers(self) -> bool:
        """Whether further samples would prove more than that the error is small."""
        return True

    @property
    def sample_limit(self) -> SampleLimit:
        usual = SampleLimit(_USUAL_SAMPLES, _ENOUGH_FOR_99 if self.counts_answers else 0)
        return SampleLimit(self.max_samples) if self.max_samples else usual

    @property
    def criteria(self) -> Criteria:
        return Criteria(self.tolerance or {}, self.metrics or {})


@dataclass(frozen=True, kw_only=True)
class Reporting(Options):
    report: PathLike | None = option(k.OUTPUT, "Also write an HTML page.", recorded=False)


@dataclass(frozen=True, kw_only=True)
class BuilderOptions(Options):
    """What TensorRT's builder is told. `compile/configuring.py` applies each."""

    heading = "TensorRT"
    workspace: int | None = option(k.SIZE, "A limit on scratch memory, such as 2G.")
    optimization_level: int | None = option(
        k.choice(range(6), "is no optimization level"), "TensorRT's own, from 0 to 5."
    )
    targets: tuple[str, ...] = option(
        k.TARGETS, "On TensorRT-RTX, a GPU to build for, or portable.", (), flag="--target"
    )
    tensorrt: str | None = option(
        k.choice(("tensorrt", "rtx"), "is not a flavour of TensorRT"),
        "The flavour, where both are installed.",
    )
    refit: bool = option(k.SWITCH, "Let TensorRT's refitter replace the weights later.", False)
    strip_weights: bool = option(k.SWITCH, "Keep the weights outside, in X.engine.onnx.", False)
    tf32: bool | None = option(k.EITHER_WAY, "Allow TF32 in FP32 products. By default it is off.")
    sparsity: bool = option(k.SWITCH, "Use sparse kernels where the weights allow it.", False)
    aux_streams: int | None = option(
        k.choice(range(33), "is no number of streams"), "The most auxiliary streams."
    )
    dla: int | None = option(k.COUNT, "Run what it can on this DLA core of a Jetson.")
    hardware_compatible: bool = option(k.SWITCH, "Build for every GPU from Ampere on.", False)
    version_compatible: bool = option(k.SWITCH, "Build for later TensorRT versions too.", False)


@dataclass(frozen=True, kw_only=True)
class BuilderSettings(BuilderOptions):
    """Those options, and the one that only experiments change."""

    edge_masks: bool = True
