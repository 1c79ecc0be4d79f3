"""What the loaders of transformers, timm, sentence-transformers and diffusers have in common.

Each has `describe`, which reads a saved folder's facts, and `load_saved`, which gives its adapter.
One whose models read files also has `consult`, which asks the library what it makes of some.
"""

import contextlib
import importlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trtsmith.core import trees
from trtsmith.core.shapes import Range
from trtsmith.errors import InputError
from trtsmith.formats.processor import Processor
from trtsmith.frontends.frameworks.adapter import Adapter, Declared, reading, require
from trtsmith.frontends.frameworks.opening import Origin, loaders_of

TRIAL_TEXTS = ("A Café in Zürich sells 12 cakes, doesn't it?", "Yes.")

_SMALL_PICTURE, _LARGE_PICTURE = 256 * 256, 512 * 512
_CLOSE = 0.1
_ADVICE = "Check that its library loads it, or give a factory such as models.py:make_model."


@dataclass(frozen=True)
class Input:
    dtype: str
    axes: tuple[Range, ...]  # Those that it gets unless the user gives others.


@dataclass(frozen=True, kw_only=True)
class SavedModel(Origin):
    """A folder as its library saved it. `framework` is the library."""

    kind: str = "saved"
    files: tuple[str, ...] = ()  # All that decides the model.
    part: str | None = None
    prompt: str | None = None  # The name of one of its own.
    trust_remote_code: bool = False
    pipeline_tokenizer: str | None = None  # Its folder, for a diffusers pipeline's text encoder.
    merged: tuple[str, str] | None = None  # The folders of a base, and of a LoRA adapter for it.
    inputs: Mapping[str, Input] = field(default_factory=dict)  # Once it has been described.


@dataclass(frozen=True)
class Facts:
    title: str
    inputs: dict[str, Input] = field(default_factory=dict)  # None are known of an odd model.
    processor: Processor = field(default_factory=Processor)
    preparation: dict[str, Any] = field(default_factory=dict)  # The options for images.
    image_processor: dict[str, Any] | None = None  # What can make the library's own again.
    notes: tuple[str, ...] = ()
    width: int | None = None  # Of a text's hidden states.


@dataclass(frozen=True)
class Consulted:
    """What a model's library makes of some texts, pictures or sounds."""

    items: Sequence[Any] = ()  # As `predict` takes them.
    inputs: Sequence[Mapping[str, np.ndarray]] = ()  # For each text or picture.
    answers: Sequence[dict[str, Any]] = ()  # For the first of them, in our keys, or empty.
    sides: tuple[Range, ...] = ()  # Of the pictures that it makes.
    by: str = ""  # What gave the answers.
    failure: str = ""  # Why there are none, though the library should have some.


def describe(saved: SavedModel) -> Facts:
    loaders = loaders_of(str(saved.framework))
    with reading(saved.path, _ADVICE), offline():
        return loaders.describe(saved)


def describe_graph(saved: SavedModel, names: list[str]) -> Facts:
    """Describe an ONNX file with these inputs, by the settings that lie with it."""
    require("transformers")
    facts = importlib.import_module("trtsmith.frontends.frameworks.libraries.transformers_facts")
    with reading(saved.path, "Give the ONNX file itself, to do without its settings."), offline():
        return facts.describe_graph(saved, names)


def consult(saved: SavedModel, facts: Facts, items: Sequence[Any], answered: int) -> Consulted:
    """Have the library prepare all of these items, and answer so many of them."""
    if saved.framework:
        loaders = loaders_of(saved.framework)
    else:
        loaders = importlib.import_module(f"{__package__}.transformers_facts")
    with reading(saved.path, _ADVICE), offline():
        return loaders.consult(saved, facts, items, answered)


def ranked(labels: Sequence[str], scores: Sequence[float]) -> dict[str, Any]:
    """Spell a classifier's answer. A label that only just leads is left open."""
    first, *others = np.argsort(np.negative(scores))
    leads = not others or scores[first] - scores[others[0]] > _CLOSE * max(1, abs(scores[first]))
    return {"score": float(scores[first])} | ({"label": labels[first]} if leads else {})


@contextlib.contextmanager
def offline() -> Iterator[None]:
    """Keep a library from fetching what a model's settings name, such as a backbone."""
    settings = require("huggingface_hub.constants")
    before, settings.HF_HUB_OFFLINE = settings.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        settings.HF_HUB_OFFLINE = before


def adapter_for(module: Any, saved: SavedModel, example: Any) -> Adapter:
    """Adapt a module for the inputs that it was described with, or for the user's example."""
    from trtsmith.frontends.frameworks.torch.loading import adapt

    if example is None and saved.inputs:
        example = nested(
            {
                name: Declared("", each.dtype, usual=tuple(axis.opt for axis in each.axes))
                for name, each in saved.inputs.items()
            }
        )
    adapter, library = adapt(module, example, owned=True), require(str(saved.framework))
    adapter.framework += f" with {library.__name__} {library.__version__}"
    return adapter


def nested(named: Mapping[str, Any]) -> dict[str, Any]:
    """Make the keywords of a call, in which `outer.inner` is an item of a dict."""
    keywords: dict[str, Any] = {}
    for name, value in named.items():
        outer, _, inner = name.partition(".")
        keywords[outer] = {**keywords.get(outer, {}), inner: value} if inner else value
    return keywords


def outputs_of(module: Any, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    torch = require("torch")
    with torch.no_grad():
        result = module(**nested({name: torch.from_numpy(a) for name, a in inputs.items()}))
    return [tensor.numpy() for tensor in trees.tensors_in(result)]


def refuse_missing_weights(
    whole: Any, missing: list[str], module: Any, inputs: Mapping[str, Input]
) -> None:
    """Refuse a `module` that uses weights which the files lack, and the library has made up.

    They become NaN, so that any use shows. Some serve only in training, or in another part.
    """
    state = whole.state_dict()
    invented = sorted(name for name in missing if name in state and state[name].is_floating_point())
    if not invented:
        return
    for name in invented:
        state[name].fill_(np.nan)
    ones = {n: np.ones([1, *(a.opt for a in i.axes[1:])], i.dtype) for n, i in inputs.items()}
    if not ones or any(np.isnan(output).any() for output in outputs_of(module, ones)):
        raise InputError(
            f"The files lack {len(invented)} of the weights of {type(whole).__name__}, such as "
            f"{invented[0]!r}, so its results would be random. Give a model that was trained "
            "and saved as that class."
        )


def needs_own_code(path: str) -> InputError:
    return InputError(
        f"The model in '{path}' needs Python code of its own, which could do anything on this "
        "machine. Read that code, and then add --trust-remote-code."
    )


def chosen_part(saved: SavedModel, title: str, parts: tuple[str, ...] = ()) -> str | None:
    """Return the part that the user named, or else the first."""
    if saved.part and saved.part not in parts:
        advice = f"Choose from {', '.join(parts)}." if parts else "Leave --component out."
        raise InputError(f"{title} has no part {saved.part!r} that can be built alone. {advice}")
    return saved.part or next(iter(parts), None)


def pictures(channels: int, height: Range, width: Range) -> Input:
    """Describe an input of images. The larger they are, the fewer make a batch."""
    pixels, batch = height.max * width.max, Range(1, 8, 32)
    if pixels > _SMALL_PICTURE:
        batch = Range(1, 2, 8) if pixels <= _LARGE_PICTURE else Range(1, 1, 2)
    if height.min != height.max:  # Pictures of different sizes make no batch.
        batch = Range.fixed(1)
    return Input("float32", (batch, Range.fixed(channels), height, width))


def trial_picture(height: int = 300, width: int = 400) -> np.ndarray:
    """Return RGB pixels in which another scale, crop, filter or order of colours shows."""
    rows, columns = np.mgrid[:height, :width]
    waves = [np.sin(rows / period) * np.cos(columns / (period + 6)) for period in (11, 17, 29)]
    grain = np.random.default_rng(0).uniform(-30, 30, (height, width, 3))
    return (127.5 + 97 * np.dstack(waves) + grain).astype(np.uint8)
