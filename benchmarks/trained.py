"""Three trained models as ONNX files, with real samples for each.

Usage: python benchmarks/trained.py [FOLDER]
"""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

SHAPES = {
    "resnet18": {"images": "1:8:32,3,224,224"},
    "minilm": {"input_ids": "1:8:32,4:32:128"},
    "ddpm": {"sample": "1:4:4,3,32,32", "timestep": "1:4:4"},
}
DDPM_SIGNAL = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))  # Its share of the variance, by step.
_SENTENCES = Path(__file__).parents[1] / "examples" / "sentences.txt"
RESNET18 = "timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf"  # With revisions.
MINILM = "Xenova/all-MiniLM-L6-v2", "751bff37182d3f1213fa05d7196b954e230abad9"
DDPM = "google/ddpm-cifar10-32", "267b167dc01f0e4e61923ea244e8b988f84deb80"


def pixels(count: int, height: int, width: int) -> np.ndarray:
    """Return seeded crops of the photographs in scikit-image and scikit-learn, as UINT8 NCHW."""
    from skimage import data
    from sklearn.datasets import load_sample_images

    originals = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    originals += load_sample_images().images
    random, crops = np.random.default_rng(0), []
    for index in range(count):
        photo = originals[index % len(originals)]
        rows = int(min(photo.shape[0], photo.shape[1] * height / width) * random.uniform(0.6, 1))
        columns = rows * width // height
        top = random.integers(photo.shape[0] - rows + 1)
        left = random.integers(photo.shape[1] - columns + 1)
        crop = Image.fromarray(photo[top : top + rows, left : left + columns])
        crops.append(np.asarray(crop.resize((width, height))))
    return np.stack(crops).transpose(0, 3, 1, 2)


def photos(count: int, size: int) -> np.ndarray:
    """Return square crops of those photographs, from 0 to 1."""
    return pixels(count, size, size).astype(np.float32) / 255


def as_imagenet(images: np.ndarray) -> np.ndarray:
    """Standardise UINT8 NCHW pixels by ImageNet's mean and deviation."""
    mean, deviation = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (images.astype(np.float32) / 255 - mean) / deviation


def _resnet18_samples() -> dict[str, np.ndarray]:
    return {"images": as_imagenet(pixels(128, 224, 224))}


def noisy_photos() -> dict[str, np.ndarray]:
    """Photographs with the noise of a random step of the model's own schedule."""
    random = np.random.default_rng(0)
    steps = random.integers(0, 1000, 64)
    signal = DDPM_SIGNAL[steps, None, None, None]
    clean = 2 * photos(64, 32) - 1
    noisy = signal**0.5 * clean + (1 - signal) ** 0.5 * random.standard_normal(clean.shape)
    return {"sample": noisy.astype(np.float32), "timestep": steps}


def _resnet18(path: Path) -> None:
    import torch
    from huggingface_hub import hf_hub_download
    from networks import export, resnet
    from safetensors.torch import load_file

    stored = load_file(hf_hub_download(RESNET18[0], "model.safetensors", revision=RESNET18[1]))
    layers = ["conv1", "bn1"]
    for block in (f"layer{stage}.{index}" for stage in "1234" for index in "01"):
        parts = "conv1", "bn1", "conv2", "bn2", "downsample.0", "downsample.1"
        layers += [f"{block}.{part}" for part in parts if f"{block}.{part}.weight" in stored]
    model = resnet([2, 2, 2, 2], bottleneck=False)
    weighted = [module for module in model.modules() if hasattr(module, "weight")]
    for module, layer in zip(weighted, [*layers, "fc"], strict=True):
        module.load_state_dict({key: stored[f"{layer}.{key}"] for key in module.state_dict()})
    export(model, {"images": torch.zeros(2, 3, 224, 224)}, path)


def _minilm(path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(MINILM[0], "onnx/model.onnx", revision=MINILM[1]), path)


def _minilm_samples() -> dict[str, np.ndarray]:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(
        hf_hub_download(MINILM[0], "tokenizer.json", revision=MINILM[1])
    )
    tokenizer.enable_padding()
    ids = np.array([row.ids for row in tokenizer.encode_batch(_SENTENCES.read_text().splitlines())])
    mask = (ids != 0).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def export_ddpm(model: Any, path: Path) -> None:
    import torch
    from networks import export

    export(model, {"sample": torch.zeros(2, 3, 32, 32), "timestep": torch.tensor([1, 2])}, path)


def _ddpm(path: Path) -> None:
    from diffusers import UNet2DModel

    export_ddpm(UNet2DModel.from_pretrained(DDPM[0], revision=DDPM[1]), path)


_MAKERS: dict[str, tuple[Callable, Callable]] = {
    "resnet18": (_resnet18, _resnet18_samples),
    "minilm": (_minilm, _minilm_samples),
    "ddpm": (_ddpm, noisy_photos),
}


def prepare(name: str, folder: Path) -> tuple[Path, Path]:
    """The paths of the model and of its samples. Only what the folder lacks is made."""
    model, samples = folder / f"{name}.onnx", folder / f"{name}.npz"
    folder.mkdir(parents=True, exist_ok=True)
    if not model.exists():
        _MAKERS[name][0](model)
    if not samples.exists():
        np.savez(samples, **_MAKERS[name][1]())
    return model, samples


if __name__ == "__main__":
    for each in SHAPES:
        print(*prepare(each, Path(sys.argv[1] if len(sys.argv) > 1 else "models")))
