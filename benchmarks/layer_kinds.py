"""Common layers in each framework, by the row that they have in the support table.

Each entry gives the kind of input that the layer takes, and a function that makes it.
"""

# Two sizes of each kind, channels first. Keras gets them channels last.
SHAPES = {
    "line": ((1, 8, 12), (3, 8, 21)),
    "image": ((1, 8, 12, 16), (3, 8, 21, 18)),
    "volume": ((1, 8, 6, 8, 8), (3, 8, 9, 11, 10)),
    "sequence": ((1, 5, 8), (3, 11, 8)),
    "tokens": ((1, 5), (3, 11)),
}


def _shared(nn, dimension):
    """PyTorch and Paddle differ here only in spelling: `Conv2d` against `Conv2D`."""

    def layer(name, *leading, **keywords):
        return lambda: getattr(nn, name.replace("#", dimension))(*leading, **keywords)

    return {
        "Convolution, 1-D": ("line", layer("Conv1#", 8, 4, 3, stride=2)),
        "Convolution, grouped and dilated": (
            "image",
            layer("Conv2#", 8, 8, 3, dilation=2, groups=4),
        ),
        "Convolution, 3-D": ("volume", layer("Conv3#", 8, 4, 3, padding=1)),
        "Batch norm": ("image", layer("BatchNorm2#", 8)),
        "Group norm": ("image", layer("GroupNorm", 2, 8, 1e-2)),
        "Layer norm": ("sequence", layer("LayerNorm", 8, 1e-3)),
        "LeakyReLU, slope 0.3": ("image", layer("LeakyReLU", 0.3)),
        "ELU, alpha 0.5": ("image", layer("ELU", 0.5)),
        "GELU": ("image", layer("GELU")),
        "Softplus": ("image", layer("Softplus", 2.0)),
        "Hard sigmoid": ("image", layer("Hardsigmoid")),
        "Clipping": ("image", layer("Hardtanh", -0.5, 0.7)),
        "Max pooling": ("image", layer("MaxPool2#", 3, 2, 1, ceil_mode=True)),
        "Average pooling": ("image", layer("AvgPool2#", 3, 2, 1)),
        "Resizing, nearest": ("image", layer("Upsample", scale_factor=2, mode="nearest")),
        "Resizing, bilinear": ("image", layer("Upsample", scale_factor=2, mode="bilinear")),
        "Resizing, bicubic": ("image", layer("Upsample", scale_factor=2, mode="bicubic")),
        "Embedding": ("tokens", layer("Embedding", 20, 8)),
    }


def torch_layers():
    from torch import nn

    class Attention(nn.MultiheadAttention):
        def forward(self, x):
            return super().forward(x, x, x)[0]

    return _shared(nn, "d") | {
        "Transposed convolution": ("image", lambda: nn.ConvTranspose2d(8, 4, 3, 2, 1, 1)),
        "Transposed convolution, 3-D": ("volume", lambda: nn.ConvTranspose3d(8, 4, 2, 2)),
        "Instance norm": ("image", lambda: nn.InstanceNorm2d(8, affine=True)),
        "Padding, constant": ("image", lambda: nn.ConstantPad2d((1, 2, 0, 3), 1.5)),
        "Padding, reflect": ("image", lambda: nn.ReflectionPad2d((1, 2, 0, 3))),
        "Padding, edge": ("image", lambda: nn.ReplicationPad2d((1, 2, 0, 3))),
        "Padding, circular": ("image", lambda: nn.CircularPad2d((1, 2, 0, 3))),
        "Attention": ("sequence", lambda: Attention(8, 2, batch_first=True)),
        "LSTM, two-way": ("sequence", lambda: nn.LSTM(8, 6, batch_first=True, bidirectional=True)),
        "GRU": ("sequence", lambda: nn.GRU(8, 6, batch_first=True)),
    }


def paddle_layers():
    from paddle import nn

    return _shared(nn, "D") | {
        "Transposed convolution": ("image", lambda: nn.Conv2DTranspose(8, 4, 3, 2, 1, 1)),
        "Transposed convolution, 3-D": ("volume", lambda: nn.Conv3DTranspose(8, 4, 2, 2)),
        "Instance norm": ("image", lambda: nn.InstanceNorm2D(8)),
        "Padding, constant": ("image", lambda: nn.Pad2D([1, 2, 0, 3], value=1.5)),
        "Padding, reflect": ("image", lambda: nn.Pad2D([1, 2, 0, 3], "reflect")),
        "Padding, edge": ("image", lambda: nn.Pad2D([1, 2, 0, 3], "replicate")),
        "Padding, circular": ("image", lambda: nn.Pad2D([1, 2, 0, 3], "circular")),
        "Attention": ("sequence", lambda: nn.MultiHeadAttention(8, 2)),
        "LSTM, two-way": ("sequence", lambda: nn.LSTM(8, 6, direction="bidirect")),
        "GRU": ("sequence", lambda: nn.GRU(8, 6)),
    }


def keras_layers():
    from keras import layers, ops

    def attention():
        layer = layers.MultiHeadAttention(2, 4)
        return lambda x: layer(x, x)

    def padding(mode, **more):
        return lambda: lambda x: ops.pad(x, [[0, 0], [0, 3], [1, 2], [0, 0]], mode, **more)

    def resizing(method):
        return lambda: layers.UpSampling2D(interpolation=method)

    return {
        "Convolution, 1-D": ("line", lambda: layers.Conv1D(4, 3, 2)),
        "Convolution, grouped and dilated": (
            "image",
            lambda: layers.DepthwiseConv2D(3, dilation_rate=2),
        ),
        "Convolution, 3-D": ("volume", lambda: layers.Conv3D(4, 3, padding="same")),
        "Transposed convolution": ("image", lambda: layers.Conv2DTranspose(4, 3, 2, "same")),
        "Transposed convolution, 3-D": ("volume", lambda: layers.Conv3DTranspose(4, 2, 2)),
        "Batch norm": ("image", layers.BatchNormalization),
        "Group norm": ("image", lambda: layers.GroupNormalization(2, epsilon=1e-2)),
        "Instance norm": ("image", lambda: layers.GroupNormalization(-1)),
        "Layer norm": ("sequence", lambda: layers.LayerNormalization(epsilon=1e-2)),
        "LeakyReLU, slope 0.3": ("image", lambda: layers.LeakyReLU(0.3)),
        "ELU, alpha 0.5": ("image", lambda: layers.ELU(0.5)),
        "GELU": ("image", lambda: layers.Activation("gelu")),
        "Softplus": ("image", lambda: layers.Activation("softplus")),
        "Hard sigmoid": ("image", lambda: layers.Activation("hard_sigmoid")),
        "Clipping": ("image", lambda: layers.ReLU(max_value=0.7, threshold=0.1)),
        "Max pooling": ("image", lambda: layers.MaxPooling2D(3, 2, "same")),
        "Average pooling": ("image", lambda: layers.AveragePooling2D(3, 2, "same")),
        "Padding, constant": ("image", padding("constant", constant_values=1.5)),
        "Padding, reflect": ("image", padding("reflect")),
        "Resizing, nearest": ("image", resizing("nearest")),
        "Resizing, bilinear": ("image", resizing("bilinear")),
        "Resizing, bicubic": ("image", resizing("bicubic")),
        "Embedding": ("tokens", lambda: layers.Embedding(20, 8)),
        "Attention": ("sequence", attention),
        "LSTM, two-way": (
            "sequence",
            lambda: layers.Bidirectional(layers.LSTM(6, return_sequences=True)),
        ),
        "GRU": ("sequence", lambda: layers.GRU(6, return_sequences=True)),
    }
