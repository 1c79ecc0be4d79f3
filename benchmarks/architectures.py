"""Networks from torchvision, timm, transformers and diffusers, with random weights.

Rules are chosen on those in `STUDIED`. Those in `UNTOUCHED` show what a stranger's network gains.
Their first run is in the docs. For another first contact, move all ten over, and put others of
their kinds in their place.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from workloads import TOKENS, Workload


def _with_biases(network: nn.Module) -> nn.Module:
    """An exporter drops a bias of zeros, which no trained network has."""
    for name, parameter in network.named_parameters():
        if name.endswith("bias") and not parameter.any():
            parameter.data.normal_(std=0.05)
    return network


class OneTensor(nn.Module):
    """Takes one tensor and gives one. Each BatchNorm has a batch's statistics, so signals live."""

    def __init__(self, network: nn.Module, shape: tuple[int, ...] | None) -> None:
        super().__init__()
        self.network = _with_biases(network.eval())
        norms = [m for m in network.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
        for norm in norms:
            norm.train().momentum = 1.0
        if norms and shape:
            with torch.no_grad():
                self(torch.randn(4, *shape))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result = self.network(x)
        return result if torch.is_tensor(result) else next(iter(result.values()))


def _torchvision(name: str, **options: Any) -> nn.Module:
    import torchvision

    return torchvision.models.get_model(name, weights=None, **options)


def _timm(name: str) -> nn.Module:
    import timm

    return timm.create_model(name)


def _transformers(kind: str, head: str = "Model", part: str = "", **settings: Any) -> nn.Module:
    import transformers

    config = getattr(transformers, f"{kind}Config")(**settings)
    return getattr(transformers, kind + head)(config).get_submodule(part)


def _lively(make: Callable[[], nn.Module]) -> nn.Module:
    """Give PyTorch's usual weights to a network whose own make its output all but constant."""
    network = make()
    for module in network.modules():
        if isinstance(module, nn.Linear | nn.BatchNorm2d):
            module.reset_parameters()
    return network


class VolumeUNet(nn.Module):
    """Three levels of a 3-D UNet, as nnU-Net lays them out."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()

        def block(source: int, target: int, stride: int = 1) -> nn.Module:
            layers: list[nn.Module] = []
            for channels, step in ((source, stride), (target, 1)):
                layers += [nn.Conv3d(channels, target, 3, step, 1)]
                layers += [nn.InstanceNorm3d(target, affine=True), nn.LeakyReLU()]
            return nn.Sequential(*layers)

        self.down = nn.ModuleList(
            [block(1, width), block(width, 2 * width, 2), block(2 * width, 4 * width, 2)]
        )
        self.grow = nn.ModuleList(nn.ConvTranspose3d(2 * n, n, 2, 2) for n in (2 * width, width))
        self.up = nn.ModuleList(block(2 * n, n) for n in (2 * width, width))
        self.head = nn.Conv3d(width, 3, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = [x := level(x) for level in self.down][:-1]
        for grow, up in zip(self.grow, self.up, strict=True):
            x = up(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


class _Conditioned(nn.Module):
    def forward(self, x: torch.Tensor, text: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
        return self.network(x, text.to(x.dtype), step, return_dict=False)[0]


class PixArt(_Conditioned):
    """Four blocks of PixArt's diffusion transformer, at their real width."""

    def __init__(self) -> None:
        import diffusers

        super().__init__()
        self.network = _with_biases(
            diffusers.PixArtTransformer2DModel(num_layers=4, sample_size=32, caption_channels=1024)
        )


class JointTransformer(nn.Module):
    """Three narrow blocks of Stable Diffusion 3, whose attention joins a picture and a text."""

    def __init__(self) -> None:
        import diffusers

        super().__init__()
        widths = {"joint_attention_dim": 1024, "caption_projection_dim": 1024}
        self.network = _with_biases(
            diffusers.SD3Transformer2DModel(
                32, num_layers=3, num_attention_heads=16, pooled_projection_dim=1024, **widths
            )
        )

    def forward(self, x: torch.Tensor, text: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
        text = text.to(x.dtype)
        return self.network(x, text, text[:, 0], step, return_dict=False)[0]


class LinearTransformer(_Conditioned):
    """Four blocks of Sana, a diffusion transformer with linear attention, at their real width."""

    def __init__(self) -> None:
        import diffusers

        super().__init__()
        heads = {"num_attention_heads": 36, "num_cross_attention_heads": 16}
        widths = {"cross_attention_head_dim": 72, "cross_attention_dim": 1152}
        self.network = _with_biases(
            diffusers.SanaTransformer2DModel(
                num_layers=4, sample_size=16, caption_channels=1024, **heads, **widths
            )
        )


def _styliser() -> nn.Module:
    """Johnson's network for style transfer, without its residual sums."""

    def layer(source: int, target: int, kernel: int, stride: int = 1) -> list[nn.Module]:
        conv = nn.Conv2d(source, target, kernel, stride, kernel // 2, padding_mode="reflect")
        return [conv, nn.InstanceNorm2d(target, affine=True), nn.ReLU()]

    layers = [*layer(3, 32, 9), *layer(32, 64, 3, 2), *layer(64, 128, 3, 2)]
    layers += [each for _ in range(6) for each in layer(128, 128, 3)]
    for width in (64, 32):
        layers += [nn.ConvTranspose2d(2 * width, width, 3, 2, 1, 1), nn.ReLU()]
    return nn.Sequential(*layers, layer(32, 3, 9)[0])


def _wrapped(make: Callable[[], nn.Module], shape: tuple[int, ...] | None) -> nn.Module:
    return OneTensor(make(), shape)


def _workloads(*rows: tuple[str, Callable[[], nn.Module], Any, int]) -> dict[str, Workload]:
    """A row has a name, a maker, a sample's shape or its tokens, and the larger batch."""
    return {
        name: Workload(
            name,
            functools.partial(_wrapped, make, shape if isinstance(shape, tuple) else None),
            {"x": shape if isinstance(shape, tuple) else (shape,)},
            None,
            (1, batch, batch),
            (1, batch),
            vocabulary=0 if isinstance(shape, tuple) else TOKENS,
        )
        for name, make, shape, batch in rows
    }


_PHOTO, _SCENE, _CLIP = (3, 224, 224), (3, 512, 512), (3, 16, 112, 112)
_vision, _image_model, _library = (
    functools.partial(functools.partial, each) for each in (_torchvision, _timm, _transformers)
)
_MATTE = {  # ViTMatte-S.
    "convstream_hidden_sizes": [48, 96, 192], "fusion_hidden_sizes": [256, 128, 64, 32],
    "backbone_config": {
        "model_type": "vitdet", "num_channels": 4, "image_size": 512, "hidden_size": 384,
        "num_attention_heads": 6, "use_relative_position_embeddings": True, "window_size": 14,
        "window_block_indices": [0, 1, 3, 4, 6, 7, 9, 10], "residual_block_indices": [2, 5, 8, 11],
        "out_features": ["stage12"],
    },
}  # fmt: skip
STUDIED = _workloads(
    ("resnext50", _vision("resnext50_32x4d"), _PHOTO, 16),
    ("convnext-tiny", _image_model("convnext_tiny"), _PHOTO, 16),
    ("mobilenet-v3", _image_model("mobilenetv3_large_100"), _PHOTO, 16),
    ("vit-small", _image_model("vit_small_patch16_224"), _PHOTO, 16),
    ("bert-base", _library("Bert"), 128, 8),
    ("deeplab-v3", _vision("deeplabv3_resnet50", weights_backbone=None), _SCENE, 4),
    ("unet-3d", VolumeUNet, (1, 64, 64, 64), 2),
    ("r2plus1d", _vision("r2plus1d_18"), _CLIP, 4),
    ("wav2vec2", _library("Wav2Vec2"), (48000,), 4),
    ("styliser", _styliser, (3, 256, 256), 4),
    ("regnet-y", _vision("regnet_y_1_6gf"), _PHOTO, 16),
    ("efficientnet-b0", _image_model("efficientnet_b0"), _PHOTO, 16),
    ("densenet121", _vision("densenet121"), _PHOTO, 16),
    ("hiera-tiny", functools.partial(_lively, _image_model("hiera_tiny_224")), _PHOTO, 16),
    ("distilbert", _library("DistilBert"), 128, 8),
    ("segformer-b0", _library("Segformer", "ForSemanticSegmentation"), _SCENE, 4),
    ("r3d-18", _vision("r3d_18"), _CLIP, 4),
    (
        "videomae-small",
        _library("VideoMAE", hidden_size=384, num_attention_heads=6, intermediate_size=1536),
        (16, *_PHOTO),
        2,
    ),
    ("whisper-encoder", _library("Whisper", part="encoder"), (80, 3000), 4),
    (
        "vitmatte",
        functools.partial(_lively, _library("VitMatte", "ForImageMatting", **_MATTE)),
        (4, 512, 512),
        2,
    ),
    ("swin-tiny", _image_model("swin_tiny_patch4_window7_224"), _PHOTO, 16),
    (
        "swin2sr",
        _library(
            "Swin2SR", "ForImageSuperResolution", embed_dim=60, depths=[6] * 4, num_heads=[6] * 4
        ),
        (3, 64, 64),
        4,
    ),
)
_DECODER = {"vocab_size": TOKENS, "num_hidden_layers": 6, "use_cache": False, "pad_token_id": 0}
_GEMMA = {  # The widths of its smallest size.
    "hidden_size": 640, "intermediate_size": 2048, "num_attention_heads": 4,
    "num_key_value_heads": 1, "head_dim": 256, "sliding_window": 128,
}  # fmt: skip
_PHI = {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12}
_PIXART_INPUTS = {"x": (4, 32, 32), "text": (120, 1024), "step": ()}
STUDIED |= _workloads(
    ("gemma-3", _library("Gemma3Text", **_DECODER, **_GEMMA), 256, 8),
    ("phi-3", _library("Phi3", **_DECODER, **_PHI, eos_token_id=1), 256, 8),
    ("mpnet", _library("MPNet", vocab_size=TOKENS, num_hidden_layers=6), 128, 8),
    ("eva-02", _image_model("eva02_small_patch14_224"), _PHOTO, 16),
    ("pvt-v2", _image_model("pvt_v2_b1"), _PHOTO, 16),
    ("efficientnet-v2", _image_model("tf_efficientnetv2_b0"), _PHOTO, 16),
    ("vovnet", _image_model("ese_vovnet39b"), _PHOTO, 16),
    ("repvit", _image_model("repvit_m1_1"), _PHOTO, 16),
    ("dac-decoder", _library("Dac", part="decoder"), (1024, 50), 4),
) | {"pixart": Workload("pixart", PixArt, _PIXART_INPUTS, None, (1, 4, 4), (1, 4))}
_JOINT_INPUTS = {"x": (16, 32, 32), "text": (77, 1024), "step": ()}
_PYTHIA = _PHI | {"intermediate_size": 3072}  # The widths of its 160M.
STUDIED |= _workloads(
    ("olmo-2", _library("Olmo2", **_DECODER, **_PHI, eos_token_id=1), 256, 8),
    ("pythia", _library("GPTNeoX", **_DECODER, **_PYTHIA), 256, 8),
    ("nomic-bert", _library("NomicBert", vocab_size=TOKENS, num_hidden_layers=6), 128, 8),
    ("dino-v3", _library("DINOv3ViT", num_register_tokens=4), _PHOTO, 16),
    ("davit", _image_model("davit_tiny"), _PHOTO, 16),
    ("edgenext", _image_model("edgenext_small"), (3, 256, 256), 16),
    ("hgnet-v2", _image_model("hgnetv2_b2"), _PHOTO, 16),
    ("rexnet", _image_model("rexnet_100"), _PHOTO, 16),
    ("moonshine", _library("Moonshine", part="encoder"), (160000,), 4),
) | {"sd-3": Workload("sd-3", JointTransformer, _JOINT_INPUTS, None, (1, 4, 4), (1, 4))}
_GROUPED = _DECODER | {"num_key_value_heads": 4, "bos_token_id": 1, "eos_token_id": 1}
_SANA_INPUTS = {"x": (32, 16, 16), "text": (120, 1024), "step": ()}
UNTOUCHED = _workloads(
    ("starcoder-2", _library("Starcoder2", **_GROUPED, **_PYTHIA), 256, 8),
    ("smollm-3", _library("SmolLM3", **_GROUPED, **_PHI), 256, 8),
    ("roformer", _library("RoFormer", vocab_size=TOKENS, num_hidden_layers=6), 128, 8),
    ("beit", functools.partial(_lively, _image_model("beit_base_patch16_224")), _PHOTO, 16),
    ("caformer", _image_model("caformer_s18"), _PHOTO, 16),
    ("mobilevit", _image_model("mobilevit_s"), (3, 256, 256), 16),
    ("rdnet", _image_model("rdnet_tiny"), _PHOTO, 16),
    ("dla-34", _image_model("dla34"), _PHOTO, 16),
    ("wavlm", _library("WavLM", num_hidden_layers=6), (48000,), 4),
) | {"sana": Workload("sana", LinearTransformer, _SANA_INPUTS, None, (1, 4, 4), (1, 4))}
