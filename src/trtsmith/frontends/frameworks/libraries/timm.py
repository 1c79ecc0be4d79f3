"""A folder that timm saved."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import timm
import timm.data

from trtsmith.core.shapes import Range
from trtsmith.formats.processor import CLASSES, EMBEDDING, Processor
from trtsmith.frontends.frameworks.adapter import Adapter
from trtsmith.frontends.frameworks.libraries import pretrained
from trtsmith.frontends.frameworks.libraries.pretrained import Consulted, Facts, SavedModel


def _load(saved: SavedModel) -> Any:
    pretrained.chosen_part(saved, "A model of timm")
    return timm.create_model(f"local-dir:{saved.path}", pretrained=True, exportable=True).eval()


def load_saved(saved: SavedModel, example: Any) -> Adapter:
    with pretrained.offline():
        return pretrained.adapter_for(_load(saved), saved, example)


def describe(saved: SavedModel) -> Facts:
    model = _load(saved)
    settings = timm.data.resolve_model_data_config(model)
    channels, height, width = settings["input_size"]
    preparation = {"fit": "resize", "mean": settings["mean"], "std": settings["std"]}
    if settings["crop_mode"] != "squash":
        short_side = int(min(height, width) / settings["crop_pct"])
        preparation |= {"fit": "crop", "short_side": short_side}
    if settings["interpolation"] in ("bilinear", "bicubic"):
        preparation["resample"] = settings["interpolation"]
    return Facts(
        f"timm's {model.pretrained_cfg['architecture']}",
        {"x": pretrained.pictures(channels, Range.fixed(height), Range.fixed(width))},
        Processor(task=CLASSES if model.num_classes else EMBEDDING, labels=_labels(model)),
        preparation,
        {"library": "timm", "name": "create_transform", "settings": settings},
    )


def consult(saved: SavedModel, facts: Facts, items: Sequence[Any], answered: int) -> Consulted:
    model = _load(saved)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    inputs, answers = [{"x": transform(picture).numpy()} for picture in items], []
    labels = facts.processor.labels or list(map(str, range(model.num_classes)))
    for each in inputs[: answered if model.num_classes else 0]:
        (logits,) = pretrained.outputs_of(model, {"x": each["x"][None]})[0]
        odds = np.exp(logits - logits.max())
        answers.append(pretrained.ranked(labels, odds / odds.sum()))
    return Consulted(items, inputs, answers, by="timm's transform and model")


def _labels(model: Any) -> tuple[str, ...]:
    names = model.pretrained_cfg.get("label_names")
    if isinstance(names, dict):
        return tuple(names.get(str(index), str(index)) for index in range(model.num_classes))
    if not names and (subset := timm.data.infer_imagenet_subset(model)):
        names = map(timm.data.ImageNetInfo(subset).index_to_description, range(model.num_classes))
    return tuple(names or ())
