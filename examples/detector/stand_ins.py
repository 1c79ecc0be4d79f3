"""A video and a detector for those who bring none. The boxes of random weights mean nothing."""

import itertools
from pathlib import Path

import av
import numpy as np
import torch
from PIL import Image
from ultralytics import YOLO

import trtsmith


def video(path: Path, size: tuple[int, int]) -> Path:
    """Write one second of drifting patches."""
    patches = np.random.default_rng(0).integers(64, 192, (9, 16, 3), np.uint8)
    pixels = np.asarray(Image.fromarray(patches).resize(size[::-1]))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", 24)
        stream.height, stream.width = size
        for index in range(24):
            moved = np.roll(pixels, index * size[1] // 128, 1)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(moved, "rgb24")))
        container.mux(stream.encode(None))
    return path


@torch.no_grad()
def detector(path: Path, side: int, video: Path) -> Path:
    """Save YOLO11n with random weights, scaled so that it finds a few boxes in this video."""
    torch.manual_seed(0)
    yolo = YOLO("yolo11n.yaml")
    network = yolo.model.eval()
    for layer in network.modules():  # With its default weights the signal dies out.
        if isinstance(layer, torch.nn.Conv2d) and layer.weight.requires_grad:
            torch.nn.init.normal_(layer.weight, std=1.4 / layer.weight[0].numel() ** 0.5)
    for branch in network.model[-1].cv2:  # Boxes reach about one cell from their centres.
        branch[-1].bias.copy_(-0.7 * torch.arange(16).repeat(4))
    frames = trtsmith.read_data(video, (1, 3, side, side), fit="letterbox")
    images = torch.from_numpy(np.concatenate(list(itertools.islice(frames, 0, 24, 6))))

    def rescale(last: torch.nn.Conv2d, _: object, logits: torch.Tensor) -> None:
        """Spread a level's class scores, and let about two in each frame pass a score of 0.25."""
        deviation, mean = torch.std_mean(logits, (0, 2, 3), keepdim=True)
        spread = 2 * (logits - mean) / deviation
        shift = (
            torch.tensor(0.25).logit() - spread.flatten().topk(2 * len(images)).values[-2:].mean()
        )
        last.weight *= 2 / deviation.transpose(0, 1)
        last.bias.copy_(2 * (last.bias - mean.flatten()) / deviation.flatten() + shift)

    hooks = [branch[-1].register_forward_hook(rescale) for branch in network.model[-1].cv3]
    network(images)
    for hook in hooks:
        hook.remove()
    torch.save({"model": network, "train_args": {"imgsz": side, "task": "detect"}}, path)
    return path
