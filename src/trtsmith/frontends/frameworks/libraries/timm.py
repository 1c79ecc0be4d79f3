"""A folder that timm saved."""

from typing import Any

import timm
import timm.data
from PIL import Image

from trtsmith.core.shapes import Range
from trtsmith.formats.processor import CLASSES, EMBEDDING, Processor
from trtsmith.frontends.frameworks.adapter import Adapter
from trtsmith.frontends.frameworks.libraries import pretrained
from trtsmith.frontends.frameworks.libraries.pretrained import Facts, SavedModel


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
    picture = Image.fromarray(pretrained.trial_picture()).convert("L" if channels == 1 else "RGB")
    return Facts(
        f"timm's {model.pretrained_cfg['architecture']}",
        {"x": pretrained.pictures(channels, Range.fixed(height), Range.fixed(width))},
        Processor(task=CLASSES if model.num_classes else EMBEDDING, labels=_labels(model)),
        preparation,
        timm.data.create_transform(**settings)(picture).numpy(),
    )


def _labels(model: Any) -> tuple[str, ...]:
    names = model.pretrained_cfg.get("label_names")
    if isinstance(names, dict):
        return tuple(names.get(str(index), str(index)) for index in range(model.num_classes))
    if not names and (subset := timm.data.infer_imagenet_subset(model)):
        names = map(timm.data.ImageNetInfo(subset).index_to_description, range(model.num_classes))
    return tuple(names or ())
