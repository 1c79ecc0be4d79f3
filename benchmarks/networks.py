"""The benchmark networks in PyTorch, with seeded random weights: they serve for speed only."""

import itertools
import math
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def export(model: nn.Module, example: dict[str, Tensor], path: Path, dynamic: bool = True) -> None:
    """Write FP32 ONNX with one output, and a dynamic batch unless told otherwise."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model.eval(),
            tuple(example.values()),
            path,
            input_names=list(example),
            output_names=["output"],
            dynamic_axes={name: {0: "batch"} for name in (*example, "output") if dynamic},
            opset_version=17,
            dynamo=False,
        )


def conv_bn(source: int, target: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(source, target, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(target)
    )


class Residual(nn.Module):
    """Convolutions with ReLUs between them, plus a skip branch that is projected if need be."""

    def __init__(self, source: int, layers: list[tuple[int, int, int]]) -> None:
        """`layers` holds (channels, kernel, stride) for each convolution."""
        super().__init__()
        widths = [source] + [layer[0] for layer in layers]
        self.body = nn.ModuleList(
            conv_bn(width, *layer) for width, layer in zip(widths, layers, strict=False)
        )
        stride = math.prod(layer[2] for layer in layers)
        same = stride == 1 and source == widths[-1]
        self.skip = nn.Identity() if same else conv_bn(source, widths[-1], 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.body[0](x)
        for layer in self.body[1:]:
            y = layer(F.relu(y))
        return F.relu(y + self.skip(x))


class ResidualUNet(nn.Module):
    """A brain MRI segmenter: 4 modalities in, 3 classes out, 32 to 512 channels."""

    def __init__(self) -> None:
        super().__init__()
        widths = [32, 64, 128, 256, 512]

        def block(source: int, target: int) -> Residual:
            return Residual(source, [(target, 3, 1), (target, 3, 1)])

        self.down = nn.ModuleList(block(a, b) for a, b in zip([4, *widths], widths, strict=False))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(w, w // 2, 2, 2) for w in widths[:0:-1])
        self.up = nn.ModuleList(block(w, w // 2) for w in widths[:0:-1])
        self.head = nn.Conv2d(widths[0], 3, 1)

    def forward(self, slices: Tensor) -> Tensor:
        skips = [self.down[0](slices)]
        for block in self.down[1:]:
            skips.append(block(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


class TimedBlock(nn.Module):
    def __init__(self, source: int, target: int, embedding: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(32, source), nn.Conv2d(source, target, 3, padding=1)
        self.time = nn.Linear(embedding, target)
        self.norm2, self.conv2 = nn.GroupNorm(32, target), nn.Conv2d(target, target, 3, padding=1)
        self.conv2.weight.data /= 4  # Such blocks start close to their skip branch.
        self.skip = nn.Identity() if source == target else nn.Conv2d(source, target, 1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        y = self.conv1(F.silu(self.norm1(x))) + self.time(time)[:, :, None, None]
        return self.conv2(F.silu(self.norm2(y))) + self.skip(x)


class DiffusionUNet(nn.Module):
    """A conditional denoiser with GroupNorm and SiLU: 6 channels and a time step in, 3 out."""

    def __init__(self, widths: tuple[int, ...] = (64, 128, 320, 512), embedding: int = 256) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.exp(-math.log(1e4) * torch.arange(32) / 32))
        self.embed = nn.Sequential(
            nn.Linear(64, embedding), nn.SiLU(), nn.Linear(embedding, embedding), nn.SiLU()
        )

        def pair(source: int, target: int) -> nn.ModuleList:
            return nn.ModuleList(TimedBlock(width, target, embedding) for width in (source, target))

        steps = list(itertools.pairwise(widths))
        self.stem = nn.Conv2d(6, widths[0], 3, padding=1)
        self.down = nn.ModuleList(
            pair(a, b) for a, b in zip((widths[0], *widths), widths, strict=False)
        )
        self.shrink = nn.ModuleList(nn.Conv2d(w, w, 3, 2, 1) for w in widths[:-1])
        self.middle = pair(widths[-1], widths[-1])
        self.grow = nn.ModuleList(nn.Conv2d(b, b, 3, padding=1) for _, b in steps[::-1])
        self.up = nn.ModuleList(pair(a + b, a) for a, b in steps[::-1])
        self.head = nn.Sequential(
            nn.GroupNorm(32, widths[0]), nn.SiLU(), nn.Conv2d(widths[0], 3, 3, padding=1)
        )

    def forward(self, image: Tensor, step: Tensor) -> Tensor:
        angles = step[:, None] * self.frequencies
        time = self.embed(torch.cat([angles.sin(), angles.cos()], 1).to(image.dtype))

        def through(blocks: nn.ModuleList, x: Tensor) -> Tensor:
            for block in blocks:
                x = block(x, time)
            return x

        skips = [through(self.down[0], self.stem(image))]
        for shrink, blocks in zip(self.shrink, self.down[1:], strict=True):
            skips.append(through(blocks, shrink(skips[-1])))
        x = through(self.middle, skips.pop())
        for grow, blocks in zip(self.grow, self.up, strict=True):
            x = grow(F.interpolate(x, scale_factor=2.0))
            x = through(blocks, torch.cat([x, skips.pop()], 1))
        return self.head(x)


def resnet(depths: list[int], bottleneck: bool) -> nn.Sequential:
    """ResNet v1.5, with its layers in the order of the published checkpoints."""
    layers: list[nn.Module] = [conv_bn(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    source = 64
    for stage, depth in enumerate(depths):
        width = 64 << stage
        for index in range(depth):
            stride = 2 if stage and not index else 1
            if bottleneck:
                body = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            else:
                body = [(width, 3, stride), (width, 3, 1)]
            layers.append(Residual(source, body))
            source = body[-1][0]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(source, 1000))


def yolo11n() -> nn.Module:
    """YOLO11n from the user's own `ultralytics`, set up as its exporter does."""
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel("yolo11n.yaml", verbose=False).eval().fuse(verbose=False)
    for module in model.modules():
        if isinstance(module, nn.Conv2d) and module.bias is not None:
            # With the default weights the signal dies out, and any result would pass for right.
            nn.init.normal_(module.weight, std=1.4 / math.sqrt(module.weight[0].numel()))
        if hasattr(module, "forward_split"):
            module.forward = module.forward_split
    head = model.model[-1]
    head.export, head.format, head.dynamic = True, "onnx", False
    with torch.no_grad():
        model(torch.zeros(1, 3, 640, 640))  # Fixes the anchors.
    return model
