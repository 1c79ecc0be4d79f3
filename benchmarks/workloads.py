"""The four benchmark models, and the batch sizes at which they are measured."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import networks
import numpy as np
import torch

TOKENS = 1000


@dataclass(frozen=True)
class Workload:
    title: str
    network: Callable[[], torch.nn.Module]
    inputs: dict[str, tuple[int, ...]]  # Without the batch axis.
    output: tuple[int, ...] | None  # None if only calls on GPU arrays are timed.
    batch_range: tuple[int, int, int]
    batches: tuple[int, ...]
    compiles: bool = True  # Whether torch.compile is among its baselines.
    same_engine: bool = False  # Whether Polygraphy also runs our engine.
    vocabulary: int = 0  # If its inputs are token ids, how many there are.

    def model(self) -> torch.nn.Module:
        torch.manual_seed(0)
        return self.network().eval()

    def arrays(self, batch: int, seed: int = 0) -> dict[str, np.ndarray]:
        random = np.random.default_rng(seed)
        if self.vocabulary:
            return {
                n: random.integers(self.vocabulary, size=(batch, *s))
                for n, s in self.inputs.items()
            }
        return {
            name: random.standard_normal((batch, *s), np.float32) for name, s in self.inputs.items()
        }

    def export(self, path: Path) -> None:
        example = {name: torch.from_numpy(array) for name, array in self.arrays(1).items()}
        networks.export(self.model(), example, path, dynamic=self.batch_range[2] > 1)


WORKLOADS = {
    "resnet50": Workload(
        "ResNet-50", lambda: networks.resnet([3, 4, 6, 3], bottleneck=True),
        {"images": (3, 224, 224)}, (1000,), (1, 8, 32), (1, 32), same_engine=True,
    ),
    "unet": Workload(
        "Residual UNet", networks.ResidualUNet,
        {"slices": (4, 240, 240)}, (3, 240, 240), (1, 4, 8), (4,),
    ),
    "diffusion": Workload(
        "Diffusion UNet", networks.DiffusionUNet,
        {"image": (6, 256, 256), "step": ()}, (3, 256, 256), (1, 1, 1), (1,),
    ),
    "yolo11n": Workload(
        "YOLO11n", networks.yolo11n,
        {"images": (3, 640, 640)}, (84, 8400), (1, 8, 32), (1, 8, 32), compiles=False,
    ),
}  # fmt: skip
