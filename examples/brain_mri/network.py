"""A residual UNet in Paddle: four modalities in, and scores for three classes out."""

import itertools

import paddle
from paddle import nn
from paddle.nn import functional as F


class Block(nn.Layer):
    def __init__(self, source: int, target: int) -> None:
        super().__init__()

        def conv(width: int, kernel: int) -> list[nn.Layer]:
            layer = nn.Conv2D(width, target, kernel, padding=kernel // 2, bias_attr=False)
            return [layer, nn.BatchNorm2D(target, momentum=0.6)]

        self.body = nn.Sequential(*conv(source, 3), nn.ReLU(), *conv(target, 3))
        self.skip = nn.Sequential(*conv(source, 1))

    def forward(self, x):
        return F.relu(self.body(x) + self.skip(x))


class ResidualUNet(nn.Layer):
    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.down = nn.LayerList(Block(*pair) for pair in itertools.pairwise([4, *widths]))
        self.grow = nn.LayerList(nn.Conv2DTranspose(w, w // 2, 2, 2) for w in widths[:0:-1])
        self.up = nn.LayerList(Block(w, w // 2) for w in widths[:0:-1])
        self.head = nn.Conv2D(widths[0], 3, 1)

    def forward(self, slices):
        skips, x = [], self.down[0](slices)
        for block in self.down[1:]:
            skips.append(x)
            x = block(F.max_pool2d(x, 2))
        for level, grow in enumerate(self.grow):
            x = self.up[level](paddle.concat([grow(x), skips[-1 - level]], 1))
        return self.head(x)
