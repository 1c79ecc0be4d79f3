"""DETR, on photographs. Its backbone is renamed for transformers' own ResNet, to need no timm."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import trained

from strangers.stranger import Answers, Arrays, Run, Stranger, from_hub, halves

_CONFIDENT, _LEAST_OVERLAP, _SCORE_SLACK = 0.7, 0.9, 0.05
_RENAMINGS = {
    r"model\.conv1": "model.embedder.embedder.convolution",
    r"model\.bn1": "model.embedder.embedder.normalization",
    r"model\.layer(\d)": lambda match: f"model.encoder.stages.{int(match[1]) - 1}.layers",
    r"\.conv(\d)": lambda match: f".layer.{int(match[1]) - 1}.convolution",
    r"\.bn(\d)": lambda match: f".layer.{int(match[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


def _renamed(key: str) -> str:
    for pattern, replacement in _RENAMINGS.items():
        key = re.sub(pattern, replacement, key)
    return key


def _fetch(folder: Path) -> None:
    from safetensors.numpy import load_file, save_file

    from_hub("facebook/detr-resnet-50", "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b")(folder)
    weights, settings = folder / "model.safetensors", folder / "config.json"
    renamed = {_renamed(k): v for k, v in load_file(weights).items() if "num_batches" not in k}
    weights.unlink()
    save_file(renamed, weights, {"format": "pt"})
    backbone = {"model_type": "resnet", "out_indices": [1, 2, 3, 4]}
    changes = {"backbone": None, "use_timm_backbone": False, "backbone_config": backbone}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | changes))


def _source(folder: Path) -> Any:
    from transformers import DetrForObjectDetection

    model, loading = DetrForObjectDetection.from_pretrained(folder, output_loading_info=True)
    if loading["missing_keys"]:
        raise ValueError(f"The renamed weights lack {sorted(loading['missing_keys'])}.")
    return model


def _detect(run: Run, inputs: Arrays, _: Path) -> np.ndarray:
    """Return each query's class, score, left, top, right and bottom."""
    outputs = run(inputs)
    odds = np.exp(outputs["logits"] - outputs["logits"].max(-1, keepdims=True))
    scores = (odds / odds.sum(-1, keepdims=True))[..., :-1]  # The last class is "no object".
    centre, size = np.split(outputs["pred_boxes"], 2, -1)
    return np.dstack([scores.argmax(-1), scores.max(-1), centre - size / 2, centre + size / 2])


def has_match(box: np.ndarray, others: np.ndarray) -> bool:
    sides = np.minimum(box[4:], others[:, 4:]) - np.maximum(box[2:4], others[:, 2:4])
    shared = sides.clip(0).prod(-1)
    union = (box[4:] - box[2:4]).prod() + (others[:, 4:] - others[:, 2:4]).prod(-1) - shared
    alike = (others[:, 0] == box[0]) & (abs(others[:, 1] - box[1]) <= _SCORE_SLACK)
    return bool((alike & (shared >= _LEAST_OVERLAP * union)).any())


def matched_boxes(expected: Answers, found: Answers) -> float:
    """Return the share of either side's confident boxes that the other side has too."""
    matches = []
    for a, b in zip(np.concatenate(expected), np.concatenate(found), strict=True):
        for boxes, others in (a, b), (b, a):
            matches += [has_match(box, others) for box in boxes if box[1] >= _CONFIDENT]
    return float(np.mean(matches))


DETR = Stranger(
    fetch=_fetch,
    source=_source,
    shapes={"pixel_values": "1:1:2,3,480,640"},
    samples=lambda _: halves({"pixels": trained.pixels(16, 480, 640)}, 2),
    feed=lambda stored: {"pixel_values": trained.as_imagenet(stored["pixels"])},
    answer=_detect,
    agreement=matched_boxes,
    wording="{:.0%} of confident boxes matched",
)
