"""Three trained models as ONNX files, with real samples for each.

Usage: python benchmarks/trained.py [FOLDER]
"""

import runpy
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

SHAPES = {
    "resnet18": {"images": "1:8:32,3,224,224"},
    "minilm": {"input_ids": "1:8:32,4:32:128"},
    "ddpm": {"sample": "1:4:4,3,32,32", "timestep": "1:4:4"},
}
_EXAMPLE = Path(__file__).parents[1] / "examples" / "minilm.py"
RESNET18 = "timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf"  # With revisions.
DDPM = "google/ddpm-cifar10-32", "267b167dc01f0e4e61923ea244e8b988f84deb80"


def photos(count: int, size: int) -> np.ndarray:
    """Seeded crops of the photographs in scikit-image and scikit-learn, from 0 to 1."""
    from skimage import data
    from sklearn.datasets import load_sample_images

    originals = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    originals += load_sample_images().images
    random, crops = np.random.default_rng(0), []
    for index in range(count):
        photo = originals[index % len(originals)]
        side = int(min(photo.shape[:2]) * random.uniform(0.6, 1))
        top, left = (random.integers(length - side + 1) for length in photo.shape[:2])
        crop = Image.fromarray(photo[top : top + side, left : left + side])
        crops.append(np.asarray(crop.resize((size, size))))
    return np.stack(crops).transpose(0, 3, 1, 2).astype(np.float32) / 255


def _resnet18_samples() -> dict[str, np.ndarray]:
    mean, deviation = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return {"images": (photos(128, 224) - mean) / deviation}


def _ddpm_samples() -> dict[str, np.ndarray]:
    """Photographs with the noise of a random step of the model's own schedule."""
    random = np.random.default_rng(0)
    steps = random.integers(0, 1000, 64)
    signal = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))[steps, None, None, None]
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
    shutil.copyfile(runpy.run_path(str(_EXAMPLE))["download"]("onnx/model.onnx"), path)


def _ddpm(path: Path) -> None:
    import torch
    from diffusers import UNet2DModel
    from networks import export

    model = UNet2DModel.from_pretrained(DDPM[0], revision=DDPM[1])
    export(model, {"sample": torch.zeros(2, 3, 32, 32), "timestep": torch.tensor([1, 2])}, path)


_MAKERS: dict[str, tuple[Callable, Callable]] = {
    "resnet18": (_resnet18, _resnet18_samples),
    "minilm": (_minilm, lambda: runpy.run_path(str(_EXAMPLE))["padded_sentences"]()),
    "ddpm": (_ddpm, _ddpm_samples),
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
