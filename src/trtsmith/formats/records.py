"""The parts of a manifest. Results and recipes share those that they have in common with it."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec
from typing_extensions import Required, TypedDict

from trtsmith.core.shapes import Profile, Range
from trtsmith.core.trees import is_tree
from trtsmith.formats.options.groups import Decoded, Preprocessing


@dataclass(frozen=True)
class SourceRecord:
    path: str
    sha256: str
    framework: str | None = None
    exporter: str | None = None
    files: tuple[str, ...] = ()  # All that its hash covers.
    revision: str | None = None  # The commit of a hub's model, whose files are then not listed.


@dataclass(frozen=True)
class PlanRecord:
    bytes: int
    sha256: str


@dataclass(frozen=True)
class TensorrtRecord:
    flavour: str
    version: str


@dataclass(frozen=True)
class PluginRecord:
    path: str
    sha256: str


@dataclass(frozen=True)
class OperatorRecord:
    """The function that was given for an operator. Only an ONNX file has a hash."""

    name: str
    function: str
    sha256: str | None = None


@dataclass(frozen=True)
class PixelInputs:
    """The inputs that take UINT8 NHWC pixels. Each gets `(pixel / 255 - mean) / std`."""

    names: tuple[str, ...] = ()
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)


@dataclass(frozen=True)
class PictureInput:
    """The model's own input that takes pictures."""

    name: str
    channels_last: bool


@dataclass(frozen=True)
class Decoding:
    """How the model's own outputs become boxes, classes, a mask or text."""

    kind: Decoded
    outputs: tuple[str, ...]  # Those that it reads. Of two, the boxes come first.
    classes: int  # 0 if the model gives labels, and no score for each class.
    class_axis: int = -1  # 0 if there is none.
    activation: Literal["none", "softmax", "sigmoid"] = "none"  # What makes scores probabilities.
    layout: str | None = None  # One of those that the kind knows.
    min_score: float = 0.25
    iou: float = 0.7
    max_boxes: int = 300
    blank: int = 0  # The class that CTC leaves out.
    max_candidates: int | None = None  # If given, boxes are suppressed without a loop.
    extras: tuple[int, ...] = ()  # The shape of what follows a box's scores, such as key points.
    strides: tuple[int, ...] = ()  # Of the grids, where boxes are offsets from their cells.


@dataclass(frozen=True)
class Steps:
    """What is done before and after the model: all that `run` needs to turn files into answers."""

    profiles: tuple[Profile, ...]  # Of the model's own inputs.
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    picture: PictureInput | None = None
    frames: bool = False  # Whether the graph takes UINT8 NHWC frames, and prepares them itself.
    decoding: Decoding | None = None
    labels: tuple[str, ...] = ()  # By class.
    labelling: Decoding | None = None  # Of a volume. `run` does it, once the windows are blended.

    def __post_init__(self) -> None:
        name = self.picture.name if self.picture else None
        ranks = {len(profile.get(name or "", ())) for profile in self.profiles}
        if not ranks or ((name or self.frames) and ranks != {4}):
            raise ValueError("its steps do not fit its inputs")

    @property
    def change_the_graph(self) -> bool:
        return self.frames or self.decoding is not None

    @property
    def decode(self) -> str | None:
        return self.decoding.kind if self.decoding else None

    @property
    def sides(self) -> tuple[Range, ...]:
        """The ranges of the height and the width that the model itself takes."""
        assert self.picture is not None
        axes = self.profiles[0][self.picture.name]
        return axes[1:3] if self.picture.channels_last else axes[2:]

    @property
    def for_files(self) -> Preprocessing:
        """What is left to do on the CPU."""
        return self.preprocessing.without_images() if self.frames else self.preprocessing


@dataclass(frozen=True)
class Verified:
    """What a result was checked for. Whoever runs it is held to that."""

    profiles: tuple[Profile, ...]
    independent_samples: bool
    narrow_share: float | None = None
    non_finite_outputs: tuple[str, ...] | None = None  # Where the source has NaN or infinity too.


@dataclass(frozen=True)
class Types:
    """All that decides a graph's types."""

    precision: str
    wide: dict[str, str] = field(default_factory=dict)  # Nodes left in FP32, with the reasons.
    unquantised: dict[str, str] = field(default_factory=dict)  # Layers left float, likewise.
    ranges: dict[str, float] = field(default_factory=dict)  # Of the quantised activations.
    fp16_io: bool = False

    @property
    def key(self) -> str:
        """The same for all that give one graph, whatever their reasons."""
        choices = sorted(self.wide), sorted(self.unquantised), sorted(self.ranges.items())
        return repr((self.precision, *choices, self.fp16_io))


@dataclass(frozen=True)
class Repair:
    name: str
    description: str


@dataclass(frozen=True)
class Workaround:
    """An edit that keeps the graph's function, and steers TensorRT round a fault of its own."""

    way: str
    nodes: tuple[str, ...]  # Where it is made.
    fault_at: str  # The node whose result was wrong. It is empty if the engine only rounded badly.


@dataclass(frozen=True)
class Trial:
    """One option that was weighed, and why it was or was not kept."""

    option: str
    kept: bool
    reason: str
    device_ms: float | None = None


@dataclass(frozen=True)
class LibraryRecord:
    """What a pipeline of transformers or diffusers reads of its model. It is only ever data."""

    name: str
    model: str  # The name of its class.
    config: dict[str, Any]
    attributes: dict[str, Any]


@dataclass(frozen=True)
class StandInFacts:
    """The keys of a manifest's `structure` beside its trees."""

    library: LibraryRecord | None = None
    defaults: dict[str, Any] = field(default_factory=dict)  # Of the arguments that were left out.
    left_out: tuple[str, ...] = ()  # Those of them that take tensors.
    unread: tuple[str, ...] = ()  # Keywords that the module accepts, and does nothing with.
    cache: tuple[str, str] | None = None  # The key-value cache's parameter, and its result's key.
    written: dict[str, str] = field(default_factory=dict)  # By input, the output of its new value.


def is_structure(stored: dict[str, Any]) -> bool:
    msgspec.convert(stored.get("positional"), list[str])
    msgspec.convert(stored, StandInFacts)
    trees = stored.get("arguments"), stored.get("result")
    return all(map(is_tree, trees)) and stored["arguments"]["kind"] == "dict"


class Work(NamedTuple):
    """What a node does at the optimal shapes. Tensors are counted in elements."""

    operations: int
    activations: int
    weights: int


class VerificationRecord(TypedDict, total=False):
    """What the check found. JSON has no infinity, so such an error is null."""

    passed: bool
    engine_executed: Required[bool]
    ran_on: str
    tolerance: Required[float]
    error: float | None
    partial: bool
    batch_sizes: list[int]
    cases: list[dict[str, Any]]
